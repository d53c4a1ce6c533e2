"""Published weights in, and folders out."""

import hashlib
import http.server
import json
import os
import threading
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers
from harness.models import hf
from safetensors.torch import load_file, save_file
from torch import nn

from harness import Refusal, Trainer
from harness.cli import tools
from harness.pretrained import hub, matching
from tests.pretrained import tiny
from tests.running import assert_close, cli, on_ranks, refused, summary

EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}


def test_fused_and_renamed_weights_load_as_from_pretrained_loads_them_and_go_back_so():
    tiny.language_model("mixtral", "mixtral", **EXPERTS)
    tiny.language_model("neox", "gpt_neox")
    assert "model.layers.0.block_sparse_moe.experts.2.w3.weight" in load_file("mixtral/model.safetensors")
    bert = transformers.BertForMaskedLM(transformers.BertConfig(**tiny.SIZES))
    bert.save_pretrained("bert")
    old = {
        key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): values
        for key, values in load_file("bert/model.safetensors").items()
    }
    torch.save(old | {"bert.embeddings.position_ids": torch.arange(512)[None]}, "bert/pytorch_model.bin")
    os.remove("bert/model.safetensors")

    def run():
        states = {}
        for name, engine in (("mixtral", "fairscale-flat"), ("neox", "fsdp2")):
            job = tiny.trainer(engine, name=name, init={"mode": "meta"})
            states[name] = job.state_dict(), job.save(f"{name}-run")
        tiny.trainer("fsdp1", name="mixtral", lora={"rank": 2}).save("lora-run")
        return states, tiny.trainer("fsdp2", "classifier", "classification", "bert", {"num_labels": 3}).state_dict()

    states, classifier = on_ranks(3, run)[2]
    for name, (state, path) in states.items():
        assert_close(state, transformers.AutoModelForCausalLM.from_pretrained(name).state_dict(), 0)
        tools.run("export", [str(path), f"{name}-out"])
        assert_close(load_file(f"{name}-out/model.safetensors"), load_file(f"{name}/model.safetensors"), 0)
    tools.run("export", ["lora-run", "lora-out"])
    assert_close(load_file("lora-out/model.safetensors"), load_file("mixtral/model.safetensors"), 0)
    body = {name: values for name, values in bert.state_dict().items() if name.startswith("bert.")}
    assert_close({name: classifier[name] for name in body}, body, 0)


class Fusing(nn.Module):
    """An earlier version had `query` and `key`, and called the last layer `old`."""

    def __init__(self, in_place=False):
        super().__init__()
        self.both, self.out, self.in_place = nn.Linear(3, 8, bias=False), nn.Linear(8, 2), in_place
        self.out.register_load_state_dict_pre_hook(lambda *_: None)
        self.register_load_state_dict_pre_hook(self.convert)

    @staticmethod
    def convert(module, state, prefix, *_):
        if prefix + "query" in state:
            query = state.pop(prefix + "query")
            state[prefix + "both.weight"] = torch.cat(
                [query.mul_(2) if module.in_place else query * 2, state.pop(prefix + "key").T]
            )
            state.update({prefix + "out." + last: state.pop(prefix + "old." + last) for last in ("weight", "bias")})

    def forward(self, x):
        return self.out(self.both(x))


def test_a_modules_own_hooks_rename_and_fuse():
    shapes = {"query": (4, 3), "key": (3, 4), "old.weight": (2, 8), "old.bias": (2,)}
    save_file({f"0.{name}": torch.randn(shape) for name, shape in shapes.items()}, "old.safetensors")
    expected = nn.Sequential(Fusing())
    expected.load_state_dict(load_file("old.safetensors"))

    def run():
        settings = {"init": {"weights": "old.safetensors"}, "engine": "fairscale"}
        states = [
            Trainer(lambda in_place=in_place: nn.Sequential(Fusing(in_place)), **settings).state_dict()
            for in_place in (False, True)
        ]
        adapted = Trainer(lambda: nn.Sequential(Fusing()), lora={"rank": 1}, **settings)
        return states, adapted.save("lora")

    states, path = on_ranks(2, run)[1]
    tools.run("export", [str(path), "merged.safetensors"])
    for state in [*states, load_file("merged.safetensors")]:
        assert_close(state, expected.state_dict(), 0)


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = hf.causal_lm("base")
        self.config = self.inner.config


class TwoHeads(transformers.LlamaForCausalLM):
    def __init__(self):
        super().__init__(transformers.AutoConfig.from_pretrained("base"))
        self.value = nn.Linear(16, 1)


def test_a_folder_has_what_its_source_had_or_is_not_written():
    tiny.language_model(tie_word_embeddings=True)
    transformers.GenerationConfig(eos_token_id=[2, 3], do_sample=True, top_p=0.7).save_pretrained("base")
    kinds = {"plain": lambda: hf.causal_lm("base"), "wrapper": Wrapper, "heads": TwoHeads}
    on_ranks(1, lambda: [Trainer(kind).save(name) for name, kind in kinds.items()])
    cli("export", "plain", "out", "--dtype", "bf16")
    model = transformers.AutoModelForCausalLM.from_pretrained("out")
    assert (model.generation_config.eos_token_id, model.generation_config.top_p, model.dtype) == (
        [2, 3],
        0.7,
        torch.bfloat16,
    )
    assert transformers.AutoTokenizer.from_pretrained("out").chat_template == tiny.template("smollm2")
    for name, cause in (("wrapper", "inner.model"), ("heads", "value.weight")):
        with pytest.raises(Refusal, match=cause):
            tools.run("export", [name, "bad"])
    assert not list(Path().glob("*bad*")) and "holds no adapter" in refused("export", "plain", "bad", "--adapter")


@pytest.mark.parametrize("kind", ["t5", "llama"])
def test_tensors_that_the_config_ties_and_the_file_has_apart_stay_apart(kind):
    sizes = {"vocab_size": 320, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    if kind == "t5":  # as Flan-T5
        transformers.T5ForConditionalGeneration(
            transformers.T5Config(**sizes, tie_word_embeddings=False)
        ).save_pretrained("base")
    else:
        tiny.language_model(tie_word_embeddings=True)
    state = load_file("base/model.safetensors") | {"lm_head.weight": torch.randn(320, 16)}
    save_file(state, "base/model.safetensors", {"format": "pt"})
    name, auto = (
        ("seq2seq", transformers.AutoModelForSeq2SeqLM)
        if kind == "t5"
        else ("causal_lm", transformers.AutoModelForCausalLM)
    )
    tokens = torch.arange(20, 26)[None]
    inputs = {"input_ids": tokens} | ({"decoder_input_ids": tokens} if kind == "t5" else {})

    def run():
        job = tiny.trainer("fsdp2", name, name, init={"mode": "meta"}, lora={"rank": 1})
        again = tiny.trainer("ddp", name, name, lora={"rank": 1}, resume=job.save("run"))
        return again.predict(**inputs).logits

    actual = on_ranks(2, run)[0]
    tools.run("export", ["run", "out"])
    for folder in ("base", "out"):
        torch.testing.assert_close(actual, auto.from_pretrained(folder)(**inputs).logits)


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves the folders hub/COMMIT as the model org/tiny. The file hub/main names the latest."""

    def do_GET(self):
        with Path("requests").open("a") as log:
            log.write(f"{self.headers['user-agent'].partition('pid/')[2].split(';')[0]} {self.path}\n")
        parts = self.path.partition("?")[0].strip("/").split("/")
        if "gated" in parts:
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        if parts[0] == "api":
            return self.answer(404, {})  # as a mirror that lists no files
        commit = Path("hub/main").read_text() if parts[3] == "main" else parts[3]
        if not Path("hub", commit).is_dir():
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if not (file := Path("hub", commit, parts[4])).exists():
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        content = file.read_bytes()
        self.answer(200, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}, content)

    do_HEAD = do_GET

    def answer(self, status, headers, content=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def local_hub(monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", os.path.abspath("hub-cache"))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield
        server.shutdown()


def test_one_process_talks_to_the_hub_and_a_run_keeps_its_revision(local_hub):
    first, second = "a" * 40, "b" * 40
    state = tiny.language_model(f"hub/{first}").state_dict()
    os.remove(f"hub/{first}/model.safetensors")
    files = {key: f"pytorch_model-{at % 2}.bin" for at, key in enumerate(state)}
    for file in set(files.values()):
        torch.save({key: state[key] for key in files if files[key] == file}, f"hub/{first}/{file}")
    Path(f"hub/{first}/pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    tiny.language_model(f"hub/{second}", hidden_size=8)
    Path("hub/main").write_text(first)

    def name_the_process():
        os.register_at_fork(
            after_in_child=lambda: setattr(huggingface_hub.constants, "HF_HUB_USER_AGENT_ORIGIN", f"pid/{os.getpid()}")
        )

    job = ["train", "model=hf_causal_lm", "model.name=org/tiny", "task=causal_lm", "data=chat", "lora.rank=1"]
    job += [
        f"data.path={tiny.write(tiny.conversations())}",
        "trainer.batch_size=2",
        "launch.nproc=2",
        "loggers.tensorboard=null",
    ]
    assert first[:12] in cli(*job, "trainer.max_steps=1", "hydra.run.dir=run", before=name_the_process)
    assert summary("run")["revisions"] == {"org/tiny": first}
    callers = {line.split(" ")[0] for line in Path("requests").read_text().splitlines() if "org/tiny" in line}
    assert len(callers) == 1 and callers != {""}

    Path("hub/main").write_text(second)
    cli(*job, "trainer.max_steps=2", "hydra.run.dir=run", "resume=auto"), cli("export", "run", "out")
    cli(*job, "trainer.max_steps=1", f"model.revision={first}", "launch.nproc=1", "hydra.run.dir=pinned")
    assert summary("run")["revisions"] == summary("pinned")["revisions"] == {"org/tiny": first}
    assert transformers.AutoConfig.from_pretrained("out").hidden_size == 16
    assert "has no revision v9" in refused(*job, "model.revision=v9")
    assert "gated model" in (output := refused(*job, "model.name=org/gated")) and "HF_TOKEN" in output


def test_a_number_in_a_files_name_is_no_checksum(local_hub, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", os.path.abspath("torch-home"))
    for commit in ("first", "second"):
        Path("hub", commit).mkdir(parents=True)
        Path("hub", commit, "checkpoint-1000.pt").write_text(commit)
        url = f"{huggingface_hub.constants.ENDPOINT}/org/tiny/resolve/{commit}/checkpoint-1000.pt"
        assert Path(hub._download_url(url)).read_text() == commit


def test_old_names_of_a_norm_are_renamed_only_if_the_model_lacks_them():
    key = "LayerNorm.gamma"
    assert matching.match_prefixes([key], {"LayerNorm.weight"}) == {"LayerNorm.weight": key}
    assert matching.match_prefixes([key], {key}) == {key: key}
