"""Published models learn what their conversations say, with the recipe's own settings."""

import itertools
import json
import re
import subprocess
import sys

import pytest
from PIL import Image, ImageDraw

from tests.commands import bind, results
from tests.conversations import turn, write_rows
from tests.support import cli

pytestmark = pytest.mark.long

COLOURS = ["red", "green", "blue", "yellow", "black", "purple"]
WORDS = """
    apple river candle tiger window pencil garden violin rocket button castle pepper mirror island jacket
    ladder marble needle orange pillow rabbit saddle ticket valley walnut basket copper dragon engine
    forest guitar hammer insect jungle kettle lemon magnet napkin oyster parrot quartz ribbon spider
    tunnel velvet wizard anchor bridge carpet desert
"""


def draw(shape, colour, shift):
    image = Image.new("RGB", (96, 96), "white")
    getattr(ImageDraw.Draw(image), {"circle": "ellipse", "square": "rectangle"}[shape])(
        (8 + shift, 30 - shift, 58 + shift, 80 - shift), fill=colour
    )
    return image


def test_smolvlm_learns_a_markdown_list_that_peft_alone_reproduces(hub, tmp_path):
    question, rows = "What colour is the door?", []  # That is the question in the model card's program.
    for number, (shift, shape, colour) in enumerate(
        itertools.product((0, 12, 24), ("circle", "square"), COLOURS)
    ):
        answer = f"- **Shape:** {shape}\n- **Colour:** {colour}\n  - on white"
        split = "train" if shift < 24 else ("val", "test")[number % 2]
        messages = [turn("user", question), turn("assistant", answer)]
        rows.append({"images": [draw(shape, colour, shift)], "messages": messages, "split": split})
    hub("HuggingFaceTB/SmolVLM-256M-Instruct")
    one_tile = bind("Vlm.image_options={'do_image_splitting': False}", "Vlm.cache_features=True", "STEPS=60")
    cli(
        "--gin_file=experiments/chat.gin",
        f"--data={write_rows(tmp_path, rows)}",
        f"--workdir={tmp_path / 'run'}",
        *one_tile,
    )
    result = results(tmp_path / "run")["xe"]
    print(result)
    assert (result["untuned"]["scores"]["accuracy"], result["test"]["scores"]["accuracy"]) == (0, 1)

    cli("export", tmp_path / "run", tmp_path / "export")
    code = re.findall(r"```python\n(.*?)```", (tmp_path / "export/README.md").read_text(), re.DOTALL)[-1]
    rows[-1]["images"][0].save(tmp_path / "photo.jpg", quality=95)
    program = "import sys\nsys.modules['purestep'] = None\n" + code.replace("THIS_FOLDER", "export")
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert printed == rows[-1]["messages"][-1]["content"] + "\n"


def test_smollm_learns_an_answer_that_depends_on_an_earlier_turn(hub, tmp_path):
    """The last question is always the same, and the test's words were never trained on."""
    rows = [
        {"messages": [
            turn("user", f"My locker's code is {word}."), turn("assistant", "Noted."),
            turn("user", "Open it."), turn("assistant", f"unlock({word})"),
        ]}
        for word in WORDS.split()
    ]  # fmt: skip
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    model = bind(f"Pretrained.name='{hub('HuggingFaceTB/SmolLM2-135M-Instruct')}'", "STEPS=40")
    cli(
        "--gin_file=experiments/chat.gin",
        f"--data={tmp_path / 'rows.json'}",
        f"--workdir={tmp_path / 'run'}",
        *model,
    )
    result = results(tmp_path / "run")["xe"]
    print(result)
    assert (result["untuned"]["scores"]["accuracy"], result["test"]["scores"]["accuracy"]) == (0, 1)
