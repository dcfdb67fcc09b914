"""Reads the import statements in the user's code, for `user_code`. Pure.

They say which modules must be sent, and which libraries the fork server may import ahead of that code.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Mapping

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
