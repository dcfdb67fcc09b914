"""Reads the import statements in the user's code, for `user_code`. Pure.

They say which modules must be sent, and which libraries the fork server may import ahead of that code.
"""

from __future__ import annotations

import ast
import dis
import re
from collections.abc import Iterable, Mapping
from types import CodeType

from tfx_k8s_trainer._debug import swallowed

# A library that is imported ahead of such code would not see what it does.
_PREPARES_IMPORTS = re.compile(
    rb"environ\s*(\[[^\]]*\]\s*\+?=[^=]|\|=|\.(setdefault|update|pop)\b)|putenv|dotenv|sys\.(path|modules)\b|monkey"
)
_IMPORTS_BY_NAME = re.compile(rb"import_module|__import__|runpy")

# Code, what a run writes, and what may hold a secret.
_STAYS_HOME = re.compile(
    rb"(?i)\.(py|db|sqlite3?|log|pem|key)$|token(?!iz|s)|secret|passw|credential|kubeconfig|account"
)

# What may stand in a literal, a default or an annotation without any code of the program running.
_INERT_NODES = (ast.Constant, ast.Name, ast.Tuple, ast.List, ast.Dict, ast.Set, ast.UnaryOp, ast.BinOp, ast.Subscript)
# What a function's opening and its import statements compile to, besides constants and IMPORT_NAME.
_INERT_INSTRUCTIONS = {
    *("RESUME", "NOP", "COPY_FREE_VARS", "MAKE_CELL", "EXTENDED_ARG", "IMPORT_FROM"),
    *("STORE_FAST", "STORE_DEREF", "POP_TOP", "SWAP", "ROT_TWO"),
}


def top_level_names(source: bytes) -> set[str]:
    return {name.partition(".")[0] for node in ast.walk(_parse(source)) for name in _names(node)}


def file_names(source: bytes) -> set[str]:
    """Quoted text that could be the relative path of a file. Hidden files, such as .env, are left out."""
    quoted = re.findall(rb"""["'}]/?(\w[-\w.]*(?:/\w[-\w.]*){0,4})(?=["'])""", source)
    return {name.decode() for name in quoted if len(name) < 200 and not _STAYS_HOME.search(name)}


def prepares_imports(sources: Iterable[bytes], has_other_setters: bool = False) -> bool:
    """Whether the sources may change how a library is imported, as by setting a variable.

    `has_other_setters` says that other files that are sent do so, and these sources might import those by name.
    """
    return any(_PREPARES_IMPORTS.search(it) or (has_other_setters and _IMPORTS_BY_NAME.search(it)) for it in sources)


def ahead(modules: Mapping[str, bytes], entry: str, function: str, only_leading: bool) -> list[str]:
    """The statements that are sure to run, in order, when `entry` is imported and its `function` is called.

    `modules` are the user's own, by their full names. With `only_leading`, none that follows other code.
    """
    found: list[str] = []
    seen: set[str] = set()

    def enter(name: str) -> bool:
        parts = name.split(".")
        for each in (".".join(parts[: end + 1]) for end in range(len(parts))):
            if each in modules and each not in seen:
                seen.add(each)
                if not run(_parse(modules[each]).body, {}):
                    return False
        return True

    def run(body: list[ast.stmt], functions: dict[str, list[ast.stmt]]) -> bool:
        for statement in body:
            names = _names(statement)
            if any(name.partition(".")[0] in own for name in names):
                members = (
                    [f"{names[0]}.{it.name}" for it in statement.names] if isinstance(statement, ast.ImportFrom) else []
                )
                if not all(map(enter, [*names, *members])):
                    return False
            elif names:
                found.extend([] if names == ["__future__"] else [ast.unparse(statement)])
            elif only_leading and not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)):
                return False
            elif isinstance(statement, (ast.Expr, ast.Assign, ast.Return)):
                for call in (node for node in ast.walk(statement) if isinstance(node, ast.Call)):
                    run(functions.pop(getattr(call.func, "id", ""), []), functions)
        return True

    own = {name.partition(".")[0] for name in modules}
    if enter(entry) and entry in modules:
        defined = {it.name: it.body for it in _parse(modules[entry]).body if isinstance(it, ast.FunctionDef)}
        run(defined.pop(function, []), defined)
    return list(dict.fromkeys(found))


def leading(modules: Mapping[str, bytes], entry: str, function: str) -> list[str]:
    """The imports of libraries that run before any other code, when `entry` is imported and its `function` is called.

    `modules` are the user's own, by their full names. Doing these imports ahead is what Python itself would do first.
    """
    walk = _LeadingImports(modules)
    if walk.enter(entry) and entry in modules:
        bodies = {it.name: it.body for it in _parse(modules[entry]).body if isinstance(it, ast.FunctionDef)}
        walk.run(bodies.get(function, []), entry)
    return list(dict.fromkeys(walk.statements))


def leading_in_bytecode(code: CodeType) -> list[str]:
    """The import statements with which a function begins."""
    statements = []
    constants = []
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            constants.append(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            level, names = constants[-2:]
            if level:  # a relative import, and so the user's own code
                break
            module = instruction.argval
            statements.append(f"from {module} import {', '.join(names)}" if names else f"import {module}")
        elif instruction.opname not in _INERT_INSTRUCTIONS:
            break
    return statements


class _LeadingImports:
    """Follows the user's modules in the order in which they run. Its methods return False at the first other code."""

    def __init__(self, modules: Mapping[str, bytes]) -> None:
        self.statements: list[str] = []
        self._modules = modules
        self._own_packages = {name.partition(".")[0] for name in modules}
        self._entered: set[str] = set()

    def enter(self, name: str) -> bool:
        parts = name.split(".")
        for each in (".".join(parts[: end + 1]) for end in range(len(parts))):
            if each in self._modules and each not in self._entered:
                self._entered.add(each)
                if not self.run(_parse(self._modules[each]).body, each):
                    return False
        return True

    def run(self, body: list[ast.stmt], module: str) -> bool:
        return all(self._run_one(statement, module) for statement in body)

    def _run_one(self, statement: ast.stmt, module: str) -> bool:
        if isinstance(statement, ast.Import):
            return all(self._import(alias.name, f"import {alias.name}") for alias in statement.names)
        if not isinstance(statement, ast.ImportFrom):
            return _is_inert(statement)
        source = self._absolute(statement, module)
        members = (f"{source}.{alias.name}" for alias in statement.names)
        return self._import(source, ast.unparse(statement)) and all(map(self.enter, members))

    def _import(self, name: str, statement: str) -> bool:
        if name.partition(".")[0] in self._own_packages:
            is_source = any(it == name or it.startswith(f"{name}.") for it in self._modules)
            return self.enter(name) and is_source  # nothing is known of a compiled module
        if name != "__future__":
            self.statements.append(statement)
        return True

    def _absolute(self, statement: ast.ImportFrom, module: str) -> str:
        if not statement.level:
            return statement.module or ""
        is_package = any(name.startswith(f"{module}.") for name in self._modules)
        package = module.rsplit(".", statement.level - is_package)[0]
        return f"{package}.{statement.module}" if statement.module else package


def _is_inert(statement: ast.stmt) -> bool:
    """A docstring, a name for a literal, or a plain `def`."""
    if isinstance(statement, ast.Expr):
        return isinstance(statement.value, ast.Constant)
    if isinstance(statement, ast.Assign):
        is_literal = not any(isinstance(node, ast.Name) for node in ast.walk(statement.value))
        has_plain_targets = all(isinstance(target, ast.Name) for target in statement.targets)
        return is_literal and has_plain_targets and _runs_no_code(statement.value)
    if isinstance(statement, ast.FunctionDef):
        evaluated = [statement.args, *filter(None, [statement.returns])]
        return not statement.decorator_list and all(map(_runs_no_code, evaluated))
    return False


def _runs_no_code(tree: ast.AST) -> bool:
    return all(isinstance(node, _INERT_NODES) for node in ast.walk(tree) if isinstance(node, ast.expr))


def _parse(source: bytes) -> ast.Module:
    with swallowed(SyntaxError, ValueError):  # the worker reports it, with a traceback
        return ast.parse(source)
    return ast.Module([], [])


def _names(node: ast.AST) -> list[str]:
    """The modules that an absolute import statement names; none for any other node."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom) and node.module and not node.level:
        return [node.module]
    return []
