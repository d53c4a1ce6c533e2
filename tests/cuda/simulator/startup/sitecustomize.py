"""Python imports this at start-up, from PYTHONPATH. It installs the simulated kernels as soon as torch is imported."""

import importlib.abc
import importlib.util
import sys


class _AfterTorch(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name != "torch" or self not in sys.meta_path:
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        sys.meta_path.insert(0, self)
        import_torch = spec.loader.exec_module

        def import_and_install(module):
            sys.meta_path.remove(self)
            import_torch(module)
            importlib.import_module("simulated_kernels").install()

        spec.loader.exec_module = import_and_install
        return spec


sys.meta_path.insert(0, _AfterTorch())
