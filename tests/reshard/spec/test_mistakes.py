"""Reading a spec: what people write by mistake, what editors do to a file, and what could exhaust the reader."""

import re

import pytest

from waypost.errors import SpecError
from waypost.reshard.files.inputs import spec_text
from waypost.reshard.model.options import SpecText
from waypost.reshard.spec import parse_spec

START = 'files: "r{tp}-{pp}.pt"\nparameters: {heads: }\nnumbers: {n: {over: pp}}\nrules:\n  - stored: l.{n}\n'

# The mistake is on the last line.
IN_A_RULE = {
    "- stroed: a": "did you mean 'stored'",
    "- from: a": "`stored:` is what",
    "- a.weight": "with the keys stored",
    "- stored:a": "the space after it",
    "- stored: {x}.weight": "in quotes",
    "- stored: {x}": "in quotes",
    "- stored: *.weight": "a pattern has no *",
    "- stored: a.*.weight": "a capture is {x}",
    r"- stored: a\.(\d+)": "a capture is {x}",
    "- stored: a.{}.b": "a capture is {x}",
    "- stored: a.{x:02d}": "pad one as {x:02}",
    "- stored: a.{n:x|y}": "must be numbers",
    "- stored: \u201ca.weight\u201d": "curly quote",
    "- stored: l.{n}": "move it up",
    "- stored: a\n  rename: b": "`name:` is what",
    "- stored: a\n  stored: b": "is a `-` missing",
    "- stored: a.{layer}\n  name: b.{layr}": "did you mean 'layr'",
    "- stored: a\n  name: b.{e}": "add `stack: e`",
    "- stored: a\n  name: [b.{e}, c.{e}]": "in quotes",
    "- {stored: 'a.{x:p|q}', name: 'b.{x:r|s}'}": "write a rule for each",
    "- stored: a\n  split: 0": "`tp: {split: 0}`",
    "- stored: a\n  tp: 0": "{split: 0}",
    "- stored: a\n  tp: column": "{split: 0}",
    "- stored: a\n  tp: {dim: 0}": "{split: 0}",
    "- stored: a\n  tp: {split:0}": "a space after the colon",
    "- stored: a\n  tp: {split: -1}": "a number from 0",
    "- stored: a\n  tp: replicate": "did you mean 'replicated'",
    "- stored: a\n  dp: replicated": "a capture of `files:`",
    "- stored: a\n  tp: {split: 0, units: haeds}": "did you mean 'heads'",
    "- stored: a\n  rotary: {heads}": "with no braces",
    "- stored: a\n  rotary: heads ** 2": "uses more than",
    "- stored: a\n  rotary: __import__('os')": "uses more than",
    "- stored: a\n  when: heads = 2": "is no expression",
    "- stored: a\n  drop:": "a value is missing",
    "- stored: a\n  pad: 128": "with the keys axis, size",
    "- stored: a\n  cast: bf16": "{stored: float16",
    "- stored: a\n  cast: {whole: bfloat}": "did you mean 'bfloat16'",
    "- stored: a\n  transpose: [1, 2]": "every axis once",
    "- stored: a.{n}\n  pp: first": "already decides",
    "- stored: a\n  name: b.{n}\n  stack: n": "`pp: {split: 0}`",
    "- {stored: null, name: a, tie: b, transpose: true}": "nothing is stored",
    "- stored: a\n   name: b": "indentation",
    "- stored: !!python/name:os.system a": "no tags",
}
WHOLE = {
    "": "it needs `rules:`",
    "rule: []": "did you mean 'rules'",
    "rules:": "`- stored: ...`",
    "- stored: a": "remove the `-`",
    "rules:\n\t- stored: a": "not tabs",
    "rules: [{stored: a}]\nname: mine": "`about:`",
    "rules: [{stored: a}]\nranks: {tp: 2}": "list only the axes",
    "rules: [{stored: a}]\nfiles: ../r{tp}.pt": "within the checkpoint's folder",
    "rules: [{stored: a}]\nparameters: {heads: 8}": "{default: ...}",
    "rules: [{stored: a}]\nparameters: [heads]": "remove the `-` or the [ ]",
    "rules: [{stored: a}]\nparameters: {a: {default: b}, b: {default: a}}": "in a circle",
    "rules: [{stored: a}]\nnumbers: {layer: }": "no rule has the capture",
    "rules: [{stored: a}]\n---\nabout: more": "one YAML document",
    "rules: &a [{<<: *a}]": "does an alias hold itself",
    "rules: " + "[" * 600 + "]" * 600: "nested very deeply",
    "rules: [{stored: '" + "1".join(f"{{{x}:01}}" for x in "abcdefgh") + "'}]": "ways to choose",
    "rules: [{stored: '" + "-".join(f"{{{x}:{'a|' * 20}a}}" for x in "bcdefgh") + "'}]": "ways to choose",
    "rules: [{stored: a, rotary: " + "9" * 400 + "}]": "uses more than",
    "{rules: [{stored: a}], config: {whole: {k0: &k0 [1], "
    + ", ".join(f"k{at + 1}: &k{at + 1} [{f'*k{at}, ' * 9}]" for at in range(10))
    + "}}}": "100000 items",
}
MISTAKES = {START + re.sub("(?m)^", "  ", rule): hint for rule, hint in IN_A_RULE.items()} | WHOLE


@pytest.mark.parametrize(("text", "hint"), MISTAKES.items(), ids=range(len(MISTAKES)))
def test_a_mistake_gives_its_line_and_a_suggestion(text, hint):
    with pytest.raises(SpecError) as caught:
        parse_spec(SpecText("my.yaml", text + "\n\n# the end\n"))
    assert re.fullmatch(rf"my\.yaml:{len(text.split(chr(10)))}: .+", str(caught.value))
    assert hint in str(caught.value)


SPEC = START + "    name: layers.{n}\n    tp: {split: 1, units: heads}\n"
SAVED = {
    "bom": SPEC.encode("utf-8-sig"),
    "crlf": SPEC.replace("\n", "\r\n").encode(),
    "cr": SPEC.replace("\n", "\r").encode(),
    "utf-16": SPEC.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": f"\ufeff{SPEC}".encode("utf-16-be"),
    "trailing blanks": SPEC.replace("\n", " \t\n\t\n").encode(),
    "no last newline": SPEC.rstrip().encode(),
    "markers": f"%YAML 1.1\n---\n{SPEC}...\n".encode(),
    "closing dashes": f"---\n{SPEC}---\n".encode(),
    "comments": SPEC.replace("\n", "  # caf\u00e9\n").encode(),
    "fenced": f"```yaml\n{SPEC}```\n".encode(),
    "capitals": SPEC.replace("over: pp", "over: PP").encode(),
    "indented": re.sub("(?m)^", "  ", SPEC).encode(),
    "from a web page": SPEC.replace(" ", "\u00a0").encode(),
}


@pytest.mark.parametrize("way", SAVED)
def test_ordinary_differences_read_the_same(tmp_path, way):
    (tmp_path / "my.yaml").write_bytes(SAVED[way])
    spec = parse_spec(spec_text(tmp_path / "my.yaml"))
    (rule,) = spec.rules
    split = rule.placements["tp"]
    assert (spec.files.text, spec.ranks, spec.numbers["n"].over) == ("r{tp}-{pp}.pt", ["tp", "pp"], ("pp",))
    assert (rule.stored[0].text, rule.whole[0].text, split.axis, split.units.text) == (
        "l.{n}",
        "layers.{n}",
        1,
        "heads",
    )
