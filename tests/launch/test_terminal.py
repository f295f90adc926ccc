"""What a terminal is sent."""

from tfdpsc.launch import terminal


def test_a_users_text_stays_text(capsys):
    name = "[bold]é:smile:\x1b[2J\r\u202e"
    terminal.say(name)
    terminal.show_table([name], [[name]])
    assert capsys.readouterr().out.count(r"[bold]é:smile:\x1b[2J\r\u202e") == 3
