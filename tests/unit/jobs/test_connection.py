import ssl

import pytest

from remory.errors import ConfigError
from remory.jobs import connection, wakeup
from remory.settings import ServiceSettings, load

VERIFIED = {"ssl_cert_reqs": ssl.CERT_REQUIRED, "ssl_check_hostname": True}


def make_app(url):
    return wakeup.make_app(ServiceSettings(redis_url=url))


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("", VERIFIED),
        ("?ssl_ca_certs=/etc/my%20ca.pem", VERIFIED | {"ssl_ca_certs": "/etc/my ca.pem"}),
        ("?ssl_certfile=/c.pem&ssl_keyfile=/k.pem", VERIFIED | {"ssl_certfile": "/c.pem", "ssl_keyfile": "/k.pem"}),
        ("?ssl_ca_certs=", VERIFIED),
        ("?ssl_cert_reqs=&ssl_check_hostname=", VERIFIED),
        ("?ssl_cert_reqs=required", VERIFIED),
        ("?ssl_check_hostname=false", VERIFIED | {"ssl_check_hostname": False}),
        ("?ssl_cert_reqs=none", {"ssl_cert_reqs": ssl.CERT_NONE}),
    ],
)
def test_tls_is_verified_unless_the_url_says_outright_not_to(query, expected):
    with make_app(f"rediss://agent:p%40ss@127.0.0.1:1/3{query}") as app:
        for each in (app.connection_for_read(), app.connection_for_write()):
            assert each.ssl == expected
            assert (each.userid, each.password, each.virtual_host) == ("agent", "p@ss", "3")


def test_a_scheme_in_capitals_is_verified_too():
    with make_app("REDISS://127.0.0.1:1") as app:
        assert app.connection_for_write().ssl == VERIFIED


@pytest.mark.parametrize("sentinels", [None, "127.0.0.1:1, 127.0.0.1:2"])
@pytest.mark.parametrize("written", ["a;b@c:d+e", "a%3Bb%40c%3Ad%2Be"])
def test_celery_and_the_queue_read_the_same_account(written, sentinels):
    settings = ServiceSettings(redis_url=f"redis://agent:{written}@127.0.0.1/3", redis_sentinels=sentinels)
    options = connection.open_redis(settings).get_connection_kwargs()

    with wakeup.make_app(settings) as app:
        broker = app.connection_for_write()
        assert (broker.userid, broker.password) == (options["username"], options["password"]) == ("agent", "a;b@c:d+e")


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("redis://:hunter2/x@127.0.0.1:1", "percent-encoded"),
        ("redis://:hunter2@127.0.0.1:1?ssl_ca_certs=/ca.pem", "need rediss://"),
        ("rediss://:hunter2@127.0.0.1:1?ssl_cert_reqs=true", "required, optional or none"),
    ],
)
def test_a_url_that_would_be_misread_is_refused_without_quoting_it(url, message):
    with pytest.raises(ConfigError, match=message) as caught:
        load(ServiceSettings, redis_url=url)

    assert "hunter2" not in str(caught.value)


def test_a_plain_address_gets_no_tls():
    with make_app("redis://127.0.0.1:1/0") as app:
        assert not app.connection_for_write().ssl
