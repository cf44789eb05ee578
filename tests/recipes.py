"""The flags of recipes that Megatron-LM and MindSpeed-LLM ship, written out again as files to import.

Each row of data/recipes.jsonl names its repository, commit and path. `expect` comes from the framework's own parser.
"""

import json
import shlex

from support import DATA, read_lines

import pangusim

RECIPES = {row["id"]: row for row in read_lines(DATA / "recipes.jsonl")}


def _words(flags):
    for name, value in flags.items():
        yield name
        if value is not True:
            yield from map(str, value if isinstance(value, list) else [value])


def _file(row):
    """The name and text of a file of the recipe's own kind."""
    if row["format"] == "megatron-yaml":
        return "recipe.yaml", json.dumps({"MODEL_ARGS": row["flags"]}, indent=1)
    if row["format"] == "mindspeed-fsdp2":
        flags = {f"--{name}": str(value) for name, value in row["flags"].items()}
        return "recipe.sh", shlex.join(["torchrun", "train_fsdp2.py", *_words(flags)])
    return "recipe.sh", shlex.join(["torchrun", "pretrain_gpt.py", *_words(row["flags"])])


def import_recipe(row, folder, changes=()):
    """The recipe as imported on its hardware, with the values that it leaves to a tokenizer."""
    name, text = _file(row)
    (folder / name).write_text(text)
    given = row.get("assume", {}) | dict(changes)
    devices = given.pop("cluster.devices", row["devices"])
    return pangusim.import_scenario(folder / name, hardware=row["hardware_guess"], devices=devices, changes=given)
