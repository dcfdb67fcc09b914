"""Describes the public names, signatures and flags. surface.json is its output for the first release."""

import importlib
import inspect
import json

MODULES = ["tfx_k8s_trainer", "tfx_k8s_trainer.executor", "tfx_k8s_trainer.kubeflow", "tfx_k8s_trainer.worker"]


def _shape(value):
    if isinstance(value, str):
        return {"value": value}
    if hasattr(value, "model_fields"):
        return {name: repr(field.default) for name, field in value.model_fields.items()}
    if isinstance(value, type) and issubclass(value, Exception):
        return {"base": value.__base__.__name__}
    described = {}
    for position, it in enumerate(inspect.signature(value).parameters.values()):
        place = "keyword" if it.kind is it.KEYWORD_ONLY else f"{it.kind.name} {position}"
        described[it.name] = f"{place}, {'required' if it.default is it.empty else repr(it.default)}"
    return described


def describe():
    from tfx_k8s_trainer._cli import main

    found = {}
    for module in map(importlib.import_module, MODULES):
        found.update({f"{module.__name__}.{name}": _shape(getattr(module, name)) for name in module.__all__})
    for name, command in main.commands.items():
        found[f"command {name}"] = {flag: it.nargs for it in command.params for flag in (*it.opts, *it.secondary_opts)}
    return found


if __name__ == "__main__":
    print(json.dumps(describe(), indent=1))
