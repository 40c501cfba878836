"""Models in the user's own files. Loading either kind runs code."""

import codecs
import fnmatch
import inspect
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from lowerbench.errors import BadInputError, root_cause, unknown
from lowerbench.models.model import Call, Model, Recipe
from lowerbench.models.sources import Source
from lowerbench.settings import Settings

_RECIPE = ("ModelQuantizer", "ModelPartitioner", "ModelPasses")


def load_saved(path: Path) -> Model:
    try:
        with path.open("rb") as file:
            program = torch.export.load(file)
    except Exception as error:
        raise BadInputError(
            f"the file is damaged, or torch {torch.__version__} cannot load it: {root_cause(error)}"
        ) from error
    if program.example_inputs is None:
        raise BadInputError("it has no example inputs. Set `example_inputs` before saving.")
    return Model(program.module(), Call(*program.example_inputs), program=program)


def script_members(source: Source) -> list[Source]:
    """The models that a script's source stands for: one, or the chosen members of a suite."""
    found = _find(source)[1]
    if not isinstance(found, Mapping):
        if source.member is not None:
            raise BadInputError(f"{source.name} is not a dict.")
        return [source]
    keys = [str(key) for key in found]
    if not keys or not all(map(callable, found.values())):
        raise BadInputError("it must be a dict of functions that return (module, inputs).")
    pattern = "*" if source.member is None else source.member
    chosen = [source.member] if source.member in keys else fnmatch.filter(keys, pattern)
    if not chosen:
        raise unknown(f"member of {source.name}", pattern, keys)
    return [replace(source, member=key) for key in chosen]


def load_script(source: Source, settings: Settings) -> Model:
    script, found = _find(source)
    if not source.name:
        module, inputs = found, getattr(script, "ModelInputs", None)
        dynamic_shapes = getattr(script, "ModelDynamicShapes", None)
        keywords = dict(getattr(script, "ModelKwargs", None) or {})
        if inputs is None and not keywords:
            if not settings.input_shapes:
                raise BadInputError("it has no ModelInputs. Add it, or give --input-shape.")
            inputs = tuple(torch.rand(shape) for shape in settings.input_shapes)
    else:
        if isinstance(found, Mapping):
            found = {str(key): value for key, value in found.items()}[str(source.member)]
        built = found()
        if not isinstance(built, tuple | list) or len(built) not in (2, 3):
            raise BadInputError(
                "it must return (module, inputs) or (module, inputs, dynamic_shapes), "
                f"and returned a {type(built).__name__}."
            )
        module, inputs, dynamic_shapes = (*built, None)[:3]
        keywords = {}
    if inspect.isclass(module) and issubclass(module, nn.Module):
        module = module()
    if not isinstance(module, nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise BadInputError(
            f"the model must be a plain torch.nn.Module, not a {type(module).__name__}."
        )
    functions = [getattr(script, name, None) for name in _RECIPE]
    for name, function in zip(_RECIPE, functions, strict=True):
        if function is not None and not callable(function):
            raise BadInputError(f"{name} must be a function that takes the target's name.")
    return as_model(module, inputs, keywords, dynamic_shapes, Recipe(*functions))


def as_model(
    module: nn.Module, inputs: Any, keywords: dict[str, Any], dynamic_shapes: Any, recipe: Recipe
) -> Model:
    model = Model(module, _as_call(module, inputs, keywords), dynamic_shapes, recipe=recipe)
    # An exported module says that it is training, whatever its graph does, and has no eval().
    if not isinstance(module, torch.fx.GraphModule) and any(m.training for m in module.modules()):
        module.eval()
        model.notes.append("The module was in training mode, and was switched with eval().")
    return model


def _as_call(module: nn.Module, inputs: Any, keywords: dict[str, Any]) -> Call:
    if inputs is None:
        return Call((), keywords)
    if isinstance(inputs, tuple | list):
        return Call(tuple(inputs), keywords)
    if isinstance(inputs, Mapping):
        try:
            inspect.signature(module.forward).bind(**inputs, **keywords)
        except TypeError:
            return Call((inputs,), keywords)
        return Call((), {**inputs, **keywords})
    return Call((inputs,), keywords)


def _find(source: Source) -> tuple[ModuleType, Any]:
    assert source.path is not None
    script = _execute(source.path.absolute())
    names = [name for name in vars(script) if not name.startswith("__")]
    if not source.name:
        if "ModelUnderTest" not in names:
            raise BadInputError(
                "it defines no model. Define ModelUnderTest and ModelInputs, or name a "
                f"function that returns (module, inputs), as in {source}:NAME."
            )
        return script, script.ModelUnderTest
    if source.name not in names:
        raise unknown(f"name in {source.path}", source.name, names)
    found = getattr(script, source.name)
    if isinstance(found, nn.Module) or not (callable(found) or isinstance(found, Mapping)):
        raise BadInputError(
            "it must be a function that returns (module, inputs), or a dict of them."
        )
    return script, found


def _execute(path: Path) -> ModuleType:
    """Run a script with its neighbours importable. Its `__main__` block does not run."""
    packages: list[str] = []
    root = path.parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        packages.insert(0, root.name)
        root = root.parent
    sys.path[:0] = dict.fromkeys((str(path.parent), str(root)))
    sys.argv = [str(path)]
    script = ModuleType("lowerbench_script")
    script.__file__ = str(path)
    script.__package__ = ".".join(packages)
    sys.modules[script.__name__] = script
    code = path.read_bytes()
    # Windows PowerShell writes UTF-16, the one marked encoding that `compile` does not read.
    wide = code.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    exec(compile(code.decode("utf-16") if wide else code, path, "exec"), vars(script))
    return script
