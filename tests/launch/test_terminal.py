"""What a terminal is sent."""

import json
import math

from tfdpsc import files
from tfdpsc.launch import terminal


def test_a_users_text_stays_text(capsys):
    name = "[bold]é:smile:\x1b[2J\r\u202e"
    terminal.say(name)
    terminal.show_table([name], [[name]])
    assert capsys.readouterr().out.count(r"[bold]é:smile:\x1b[2J\r\u202e") == 3


def test_printed_json_is_strict():
    text = files.json_text({"figures": [math.nan, -math.inf, 0.1], "NaN": "\x9b"})
    assert json.loads(text) == {"figures": [None, None, 0.1], "NaN": "\x9b"} and text.isascii()
