"""Questions about a command's text, answered by a bash parser."""

import posixpath
import re
import shlex
from collections.abc import Iterator

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

_BASH = Language(tree_sitter_bash.language())
_WRAPPERS = {"sudo", "doas", "env", "command", "exec", "nice", "nohup", "time", "timeout", "xargs", "busybox"}
_WRAPPER_OPERAND = re.compile(r"-.*|\w+=.*|[\d.]+[smhd]?", re.DOTALL)
SHELLS = {"sh", "bash", "dash", "zsh"}
_MAX_DEPTH = 4
_MAX_WORD = 2000
"""`shlex` is slow on a longer one."""


def parse(script: str) -> Node:
    return Parser(_BASH).parse(script.encode(errors="replace") + b"\n").root_node


def nodes(script: str) -> Iterator[Node]:
    waiting = [parse(script)]
    while waiting:
        yield (node := waiting.pop())
        waiting += reversed(node.children)


def text_of(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


def is_unfinished(script: str) -> bool:
    """Whether a shell could want another line. A syntax error counts as that too."""
    if (len(script) - len(script.rstrip("\\"))) % 2:
        return True
    open_documents = 0
    for node in nodes(script):
        if node.has_error:
            return True
        open_documents += (node.type == "heredoc_start") - (node.type == "heredoc_end" and bool(node.text))
    return open_documents > 0


def calls(script: str, depth: int = 0) -> Iterator[tuple[Node, list[str]]]:
    """Each simple command with its words, also of the code that is handed to `eval` or to a shell."""
    for node in nodes(script):
        if node.type != "command" or not (words := words_of(node)):
            continue
        yield node, words
        if depth < _MAX_DEPTH and (inner := _inner_script(node, words)):
            yield from calls(inner, depth + 1)


def words_of(command: Node) -> list[str]:
    """Unquoted, and without `sudo` and its like. The first is the program's name without its folder."""
    parts = [*command.children_by_field_name("name"), *command.children_by_field_name("argument")]
    words, at = [_unquoted(text_of(part)) for part in parts], 0
    while at < len(words) and posixpath.basename(words[at]) in _WRAPPERS:
        at += 1
        while at < len(words) and _WRAPPER_OPERAND.fullmatch(words[at]):
            if words[at - 1 : at + 1] == ["command", "-v"]:
                return words[at - 1 :]
            at += 2 if words[at] in ("-u", "-g", "--user") else 1
    return [posixpath.basename(words[at]), *words[at + 1 :]] if at < len(words) else []


def _inner_script(node: Node, words: list[str]) -> str:
    if words[0] == "eval":
        return " ".join(words[1:])
    if words[0] not in SHELLS and words[0] != "su":
        return ""
    for at, word in enumerate(words[:-1]):
        if re.fullmatch(r"-[a-z]{0,5}c[a-z]{0,5}", word):
            return words[at + 1]
    redirects = node.parent.children_by_field_name("redirect") if node.parent else []
    return "".join(text_of(part) for it in redirects for part in it.children if part.type == "heredoc_body")


def _unquoted(word: str) -> str:
    if len(word) > _MAX_WORD:
        return word.strip("\"'")
    try:
        return " ".join(shlex.split(word)) if re.search(r"""["'\\]""", word) else word
    except ValueError:
        return word
