"""Run with: python3 -m unittest"""

import unittest

from versions import is_version, sort_key


class Versions(unittest.TestCase):
    def test_other_tags_are_not_versions(self):
        assert not is_version("nightly")

    def test_ten_comes_after_nine(self):
        assert sort_key("1.9.0") < sort_key("1.10.0")

    def test_a_candidate_comes_before_its_release(self):
        assert sort_key("2.0.0-rc.1") < sort_key("2.0.0")
