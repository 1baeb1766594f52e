"""The one table of layers. Every contract test runs over `TABLE`."""

from tests.layers.row import Row

TABLE: list[Row] = []
