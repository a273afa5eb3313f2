"""No error message holds a URL's credentials."""

import pytest

from leansvm import InputError


@pytest.mark.parametrize("query", ["?s3cret", "?s3cret&a=1", "?a=b:s3cret,x"])
def test_query_is_redacted(query):
    actual = str(InputError(f"cannot read http://a:b@c@host/x.tif{query}: gone"))
    assert actual == "cannot read http://host/x.tif: gone"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("read http://user:pass word@host/a.csv now", "read http://host/a.csv now"),
        ("http://user:SEC/RET@host:80/a.csv", "http://host:80/a.csv"),
        ("http://host:8080/img@2x.tif", "http://host:8080/img@2x.tif"),
    ],
)
def test_password_with_any_characters_is_redacted(text, expected):
    assert str(InputError(text)) == expected
