"""Which imports the fork server may do ahead: only those that no code of the user's can precede."""

import pytest

from tfx_k8s_trainer._packaging import imports


def leading(entry="train", **modules):
    sources = {name.replace("__", "."): text.encode() for name, text in modules.items()}
    return imports.leading(sources, entry, "run_fn")


def test_they_are_followed_through_the_users_modules_and_into_the_function():
    train = """'Text.'
import json, helper
SIZES = [1, -2]
def run_fn(args: dict = None):
    import keras
    configure()
    import late
"""
    assert leading(train=train, helper="from numpy import ones") == [
        "import json",
        "from numpy import ones",
        "import keras",
    ]


@pytest.mark.parametrize(
    "code",
    [
        "env = os.environ",
        "configure()",
        "os.environ['A'] = '1'",
        "A = configure()",
        "env |= {'A': '1'}",
        "@configure\ndef f(): pass",
        "def f(x=configure()): pass",
        "def f() -> tf.keras.Model: pass",
        "class A: configure()",
        "if True: configure()",
    ],
)
def test_no_import_overtakes_other_code(code):
    assert leading(train="import helper\nimport jax", helper=f"import os\n{code}\nimport numpy") == ["import os"]


def test_relative_imports_are_followed():
    modules = {"pkg": "from . import a", "pkg__a": "import numpy\nfrom .b import B", "pkg__b": "import os\nB = f()"}
    assert leading("pkg.train", pkg__train="import jax", **modules) == ["import numpy", "import os"]


def test_a_compiled_module_of_the_users_is_other_code():
    assert leading(train="import os\nimport pkg.compiled\nimport jax", pkg="") == ["import os"]


def test_a_function_that_goes_as_bytecode_has_leading_imports_too():
    def train():
        import os.path as paths
        from json import dumps, loads

        print(paths, dumps, loads)
        import jax  # noqa: F401

    assert imports.leading_in_bytecode(train.__code__) == ["import os.path", "from json import dumps, loads"]
