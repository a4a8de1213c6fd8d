from dataclasses import dataclass, replace
from typing import Annotated

import pytest
from annotated_types import Interval

from hpc.errors import SettingError
from hpc.settings import schema
from pipelines.config import ViewsConfig


@dataclass
class Mine:
    band: Annotated[float, Interval(gt=0, le=1)] = 0.2
    sizes: "tuple[int, ...] | None" = ()


def test_a_users_plain_dataclass_is_read_like_our_own():
    assert schema.build(Mine, {"band": "1e-1", "sizes": "1e3"}) == Mine(0.1, (1000,))
    assert schema.build(Mine, {"sizes": None}).sizes is None
    with pytest.raises(SettingError, match=r"method\.band is 0, but must be above 0 and at most 1"):
        schema.build(Mine, {"method.band": "0"}, "method.")


def test_views_that_are_built_in_python_have_their_bounds_checked():
    views = ViewsConfig(size=32, std="auto", blur_probability=(1.0, 0.1))
    with pytest.raises(SettingError, match="size is 4, but must be from 8 to 4096"):
        replace(views, size=4)
