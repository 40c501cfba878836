"""Check that the names which the user docs show still take the calls that they took.

Each package pins them in `tests/released.json`. This prints the row for a newly documented name:

    python packages/core-dimorder/tests/released_surface.py MODULE:NAME...
"""

import inspect
import json
import pkgutil
import re
import sys
from inspect import Parameter

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


def describe(value):
    if inspect.isclass(value) or inspect.isfunction(value) or inspect.ismethod(value):
        return {"parameters": [parameter(p) for p in inspect.signature(value).parameters.values()]}
    return {}


def parameter(given):
    text = re.sub(r" at 0x\w+", "", repr(given.default))  # A function's address varies by run.
    default = None if given.default is given.empty else text
    return {"name": given.name, "kind": given.kind.name, "default": default}


def assert_stands(path):
    """Every name is still there and exported, and every call that worked still binds."""
    for name, released in json.loads(path.read_text(encoding="utf-8")).items():
        module, member = name.split(":")
        assert member.split(".")[0] in pkgutil.resolve_name(module).__all__, name
        now = describe(pkgutil.resolve_name(name))
        if "parameters" in released:
            assert_compatible(name, released["parameters"], now["parameters"])


def assert_compatible(name, old, new):
    def positional(parameters):
        return [p["name"] for p in parameters if getattr(Parameter, p["kind"]) in POSITIONAL]

    assert positional(new)[: len(positional(old))] == positional(old), name
    for before in old:
        if before["kind"].startswith("VAR"):
            assert before["kind"] in [after["kind"] for after in new], (name, before)
            continue
        (after,) = [p for p in new if p["name"] == before["name"]] or [None]
        assert after, f"{name} has lost {before['name']}"
        assert after["kind"] in (before["kind"], "POSITIONAL_OR_KEYWORD"), (name, before)
        assert before["default"] in (None, after["default"]), (name, before)
    known = {p["name"] for p in old}
    added = [p for p in new if p["name"] not in known and not p["kind"].startswith("VAR")]
    assert all(p["default"] for p in added), f"{name} has a new required parameter"


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(f" {json.dumps(name)}: {json.dumps(describe(pkgutil.resolve_name(name)))},")
