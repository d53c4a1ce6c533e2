"""Python imports this at start-up, from PYTHONPATH. It installs the simulated kernels as soon as torch is imported."""

import importlib.abc
import importlib.util
import sys


class _AfterImport(importlib.abc.MetaPathFinder):
    """Calls a function of `simulated_kernels` once a package has been imported."""

    def __init__(self, package, function):
        self._package, self._function = package, function

    def find_spec(self, name, path, target=None):
        if name != self._package or self not in sys.meta_path:
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        sys.meta_path.insert(0, self)
        if spec is None:
            return None
        import_package = spec.loader.exec_module

        def import_and_install(module):
            sys.meta_path.remove(self)
            import_package(module)
            getattr(importlib.import_module("simulated_kernels"), self._function)()

        spec.loader.exec_module = import_and_install
        return spec


sys.meta_path[:0] = [_AfterImport("torch", "install"), _AfterImport("bitsandbytes", "install_for_bitsandbytes")]
