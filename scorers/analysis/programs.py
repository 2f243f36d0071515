"""The programs that shell code starts, read with a bash parser."""

import posixpath
import re
import shlex
from collections.abc import Iterator, Sequence
from functools import lru_cache

import tree_sitter_bash
from tree_sitter import Language, Node, Parser, Query, QueryCursor

_BASH = Language(tree_sitter_bash.language())
_PARTS = Query(_BASH, "(command) @command (function_definition name: (word) @function)")
_BUILTIN = re.compile(
    r"[.:\[]|alias|bg|break|builtin|cd|command|continue|declare|dirs|disown|echo|eval|exec|exit|export|false|fg"
    r"|getopts|hash|help|history|jobs|kill|let|local|mapfile|popd|printf|pushd|pwd|read|readarray|readonly|return"
    r"|set|shift|shopt|source|test|time|trap|true|type|ulimit|umask|unalias|unset|wait"
)
_SHELLS = ("bash", "sh", "dash", "zsh")
_WRAPPERS = {
    # Each starts the command that follows its options. These are the options that take a value.
    "command": "",
    "env": "-u -C --unset --chdir",
    "exec": "-a",
    "nice": "-n --adjustment",
    "nohup": "",
    "setsid": "",
    "stdbuf": "-i -o -e",
    "sudo": "-u -g -C -D -h -p --user --group --chdir",
    "time": "-f -o",
    "timeout": "-k -s --kill-after --signal",
    "xargs": "-a -d -E -I -L -n -P -s",
}
_OPERAND = re.compile(r"-.*|\w+=.*|[\d.]+[smhd]?", re.DOTALL)
_NAME = re.compile(r"\w[\w.+-]*")
_VERSION = re.compile(r"^(python|pip)[\d.]+$")
_MAX_DEPTH = 8


def programs(scripts: Sequence[str]) -> frozenset[str]:
    """Without bash's builtins, the functions that the scripts define, and names held in variables."""
    parsed = [_parse(script, 0) for script in scripts]
    functions = {name for _, defined in parsed for name in defined}
    return frozenset(name for called, _ in parsed for name in called) - functions


@lru_cache(maxsize=4096)
def _parse(script: str, depth: int) -> tuple[set[str], set[str]]:
    """The names that it calls, and the functions that it defines."""
    tree = Parser(_BASH).parse(script.encode(errors="replace") + b"\n")
    found = QueryCursor(_PARTS).captures(tree.root_node)
    called, defined = set(), set(map(_text, found.get("function", ())))
    for node in found.get("command", ()):
        parts = [*node.children_by_field_name("name"), *node.children_by_field_name("argument")]
        for first, *rest in _commands(list(map(_word, parts))):
            name = _VERSION.sub(r"\1", posixpath.basename(first))
            if _NAME.fullmatch(name) and not _BUILTIN.fullmatch(name):
                called.add(name)
            if name in _SHELLS and depth < _MAX_DEPTH:
                inner = _parse(_inner_script(node, rest), depth + 1)
                called |= inner[0] - inner[1]
    return called, defined


def _commands(words: list[str]) -> Iterator[list[str]]:
    """The command, and those that it starts in turn. A wrapper is not itself counted."""
    while words and (wrapper := posixpath.basename(words[0])) in _WRAPPERS:
        words = [] if wrapper == "command" and words[1:2] in (["-v"], ["-V"]) else words[1:]
        while words and _OPERAND.fullmatch(words[0]):
            words = words[2 if words[0] in _WRAPPERS[wrapper].split() else 1 :]
    if words:
        yield words
    if words and posixpath.basename(words[0]) == "find":
        for index, word in enumerate(words[:-1], 1):
            if word in ("-exec", "-execdir"):
                yield words[index:]


def _inner_script(shell: Node, arguments: Sequence[str]) -> str:
    """What a shell is given with -c, or else in a here-document."""
    for index, word in enumerate(arguments[:-1], 1):
        if re.fullmatch(r"-[a-z]*c[a-z]*", word):
            return arguments[index]
    redirects = shell.parent.children_by_field_name("redirect") if shell.parent else []
    return "".join(_text(part) for it in redirects for part in it.children if part.type == "heredoc_body")


def _word(node: Node) -> str:
    text = _text(node)
    if not re.search(r"""["'\\]""", text):
        return text
    try:
        return " ".join(shlex.split(text))
    except ValueError:
        return text


def _text(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")
