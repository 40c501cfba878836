"""A program that follows the docs of any release keeps working."""

from pathlib import Path

from released_surface import assert_stands


def test_every_released_name_takes_the_calls_that_it_took():
    assert_stands(Path(__file__).with_name("released.json"))
