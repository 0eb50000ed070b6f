import importlib.util
import inspect

from megatron.core.optimizer import emerging_optimizers


def test_megatron_still_imports_a_module_that_the_library_lacks():
    assert "from emerging_optimizers.legacy_soap import" in inspect.getsource(emerging_optimizers)
    assert importlib.util.find_spec("emerging_optimizers.legacy_soap") is None
