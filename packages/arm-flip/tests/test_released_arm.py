"""A program written against any release keeps working."""

from pathlib import Path

from released_surface import assert_stands


def test_every_released_name_takes_the_calls_that_it_took():
    releases = sorted((Path(__file__).parent / "released").glob("*.json"))
    assert releases
    for release in releases:
        assert_stands(release)
