import subprocess
import sys

IMPORT_CORE = """
import importlib, pkgutil, sys
import actorlab.core
for module in pkgutil.iter_modules(actorlab.core.__path__, "actorlab.core."):
    importlib.import_module(module.name)
print(sorted({"torch", "pandas", "av", "cv2"} & sys.modules.keys()))
"""


def test_core_imports_no_slow_library():
    """Every command imports it, even to print its help."""
    assert subprocess.check_output([sys.executable, "-c", IMPORT_CORE], text=True) == "[]\n"
