"""No class name in the source has two meanings."""

import ast
from collections import Counter

import pytest
from support import REPOSITORY

pytestmark = pytest.mark.unit


def test_each_class_name_stands_once():
    trees = [ast.parse(file.read_text()) for file in (REPOSITORY / "src").rglob("*.py")]
    names = Counter(node.name.lstrip("_") for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert len(names) > 100 and [name for name, count in names.items() if count > 1] == []
