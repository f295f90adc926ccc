import pytest

from tfdpsc.data.schema import Column, Schema


@pytest.fixture
def images():
    return Schema("image", ("a", "b", "c"), (8, 8, 1), "uint8")


@pytest.fixture
def vectors():
    return Schema("array", ("a", "b", "c"), (6,))


@pytest.fixture
def table():
    age = Column("age", "age", "number", knots=(0.0, 30.0, 60.0, 90.0))
    job = Column("job", "job", "category", categories=("cook", "pilot"))
    return Schema("table", ("no", "yes"), columns=(job, age))
