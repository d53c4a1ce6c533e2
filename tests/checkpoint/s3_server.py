"""moto's S3 server on loopback: python -m tests.checkpoint.s3_server PORT FOLDER.

It logs each request in FOLDER/requests. While FOLDER/fail or FOLDER/hold exists, the requests that the pattern in it
matches are answered with an error, or not at all.
"""

import logging
import re
import sys
import time
from pathlib import Path

from moto.server import create_backend_app
from werkzeug.serving import run_simple


def serve(port, folder):
    moto = create_backend_app("s3")

    def applies(rule, request):
        try:
            return re.search((folder / rule).read_text() or "$^", request)
        except FileNotFoundError:
            return False

    def app(environ, start_response):
        request = f"{environ['REQUEST_METHOD']} {environ['PATH_INFO']}"
        with (folder / "requests").open("a") as log:
            log.write(request + "\n")
        is_lost = applies("hold", request)
        while applies("hold", request):
            time.sleep(0.02)
        if is_lost or applies("fail", request):
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            start_response("400 Bad Request", [("Content-Type", "application/xml")])
            key = re.search(r"Credential=(\w+)", environ.get("HTTP_AUTHORIZATION", ""))
            return [f"<Error><Code>Planted</Code><Message>no luck for {key and key[1]}</Message></Error>".encode()]
        return moto(environ, start_response)

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    run_simple("127.0.0.1", port, app, threaded=True)


if __name__ == "__main__":
    serve(int(sys.argv[1]), Path(sys.argv[2]))
