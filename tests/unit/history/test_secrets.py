import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from remory.history.secrets import MASK, mask_secrets, secret_masker
from tests.support.histories import assistant, call, calls, user

VALUE = "q7Lm2-not-real-4Xz9"
# Built from parts, so that no scanner takes this file for a leak.
FILLER = "Ab1" * 12
SHAPED = [prefix + FILLER for prefix in ("sk-ant-", "sk_live_", "ghp_", "glpat-", "xoxb-", "AIza", "hf_", "npm_")]
PLACES = [
    "curl -H 'Authorization: Bearer {}' https://a.test",
    'curl -H "authorization: Basic {}"',
    "Authorization: {}",
    "headers = {{'Authorization': 'token {}'}}",
    "X-Api-Key: {}\nAccept: */*",
    "PRIVATE-TOKEN: {}",
    "postgres://shop:{}@db.test/stock",
    "redis://:{}@localhost",
    "https://a.test/v1?page=2&api_key={}&size=9",
    "https://a.test/map?key={}",
    "https://a.test/blob?sv=2024&sig={}",
    "export STRIPE_KEY={} && make",
    "A=1\nDB_PASS={}\nB=2",
    "PGPASSWORD='{}' psql",
    'AWS_SECRET_ACCESS_KEY = "{}"',
    "aws_secret_access_key = {}",
    '{{"user": "ann", "clientSecret": "{}"}}',
    '{{"token": "{}"}}',
    "db:\n  password: {}\n  port: 1",
    "Server=a;Password={};Port=1",
    "<password>{}</password>",
    'os.environ["API_TOKEN"] = "{}"',
    "deploy --password {} --fast",
    "deploy --token={}",
    "curl -s -u ann:{} https://a.test",
    "mysql -u root -p{} stock",
    "sshpass -p '{}' ssh web1",
    "redis-cli -h a -a {} ping",
    "docker login -u ann -p {} hub.test",
    "The password is {}.",
    "The password for the staging database is `{}`",
    "Das Passwort lautet {}",
    "数据库密码是{}",
]


@pytest.mark.parametrize("place", PLACES)
def test_only_the_credential_is_masked(place):
    assert mask_secrets(place.format(VALUE)) == place.format(MASK)
    assert mask_secrets(place.format(MASK)) == place.format(MASK)


@pytest.mark.parametrize("place", PLACES)
def test_a_credential_in_escaped_arguments_is_masked_and_they_stay_json(place):
    arguments = json.dumps({"command": place.format(VALUE), "cwd": "a"}, ensure_ascii=False)

    assert json.loads(mask_secrets(arguments)) == {"command": place.format(MASK), "cwd": "a"}


@pytest.mark.parametrize("token", [*SHAPED, "AKIA" + "A1" * 8, f"eyJ{FILLER}.eyJ{FILLER}.{FILLER}"])
def test_a_token_is_known_by_its_shape(token):
    assert mask_secrets(f"Use {token} here") == f"Use {MASK} here"


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("Cookie: sid=a81f; theme=dark\nHost: a", "Cookie: [masked]\nHost: a"),
        ("host=db password=swordfish port=1", "host=db password=[masked] port=1"),
        ("db:\n  password: swordfish", "db:\n  password: [masked]"),
        ('{"password": "a \\"b\\" c1", "n": 1}', '{"password": "[masked]", "n": 1}'),
        ('{"password": 481516}', '{"password": "[masked]"}'),
        ("amqp://ann:p@ss1@mq.test", "amqp://ann:[masked]@mq.test"),
    ],
)
def test_odd_values_are_masked_whole(text, masked):
    assert mask_secrets(text) == masked


@pytest.mark.parametrize("ending", ["-----END RSA PRIVATE KEY-----", ""])
def test_a_private_key_is_masked_even_if_it_is_cut_off(ending):
    opening = "-----BEGIN RSA " + "PRIVATE KEY-----\n"
    key = f"{opening}{FILLER}\n{FILLER}==\n{ending}"

    assert mask_secrets(key) == opening + MASK + ending
    assert json.loads(mask_secrets(json.dumps(key))) == opening + MASK + ending


@pytest.mark.parametrize(
    "text",
    [
        'password = request.POST["password"]',
        "def login(token: str, password: str | None = None, api_key: SecretStr = KEY):",
        "connect(password=password, secret=self.secret, api_key=key)",
        "password = form.cleaned_data.get('password1')",
        "max_tokens=100",
        'curl -H "Authorization: Bearer $TOKEN" -u ann:$PASS https://a.test?key=${KEY}',
        'headers = {"Authorization": f"Bearer {token}"}',
        "sorted(rows, key=lambda row: row.id)",
        '{"next_page_token": "CAoQAA9x81kd", "pageToken": "a81f92kd0", "key": "PROJ-12345"}',
        "commit 30f2c72e1b9d4c0a8f7e6d5c4b3a29180f7e6d5c",
        '{"payment_id": "credit_card_4421486", "id": "pi_3MtwBwLkdIwHu7ix28a3tqPa"}',
        "API_KEY=os.environ['API_KEY']",
        "apiKey: string;\n  password: string\n",
        "The password is incorrect, and the token is expired.",
        'input("Password: ") or print("none")',
        "PWD=/home/ann/shop",
        "mkdir -p out && mysql -u root -p stock && ssh -p 22 web1",
        "http://localhost:8000/@ann and git@github.com:ann/shop.git",
        "task-runner-for-the-nightly-build-2024",
        "eos_token='<|im_end|>'",
        "if password == other1234:",
    ],
)
def test_code_and_ordinary_values_are_left_alone(text):
    assert mask_secrets(text) == text


def test_a_later_echo_of_a_credential_is_masked():
    mask = secret_masker([calls(call("1", f"export API_TOKEN={VALUE}")), user("The password is hunter22.")])

    assert mask(f"Rejected {VALUE}; try hunter22") == "Rejected [masked]; try [masked]"
    assert mask(json.dumps(f"a\n{VALUE}")) == json.dumps("a\n[masked]")
    assert mask("hunter222 and TOKEN=zz91kd02x") == "hunter222 and TOKEN=[masked]"


def test_a_password_that_is_an_ordinary_word_is_masked_only_in_its_place():
    mask = secret_masker([assistant("POSTGRES_PASSWORD=postgres")])

    assert mask("POSTGRES_PASSWORD=postgres postgres -D data") == "POSTGRES_PASSWORD=[masked] postgres -D data"


@pytest.mark.parametrize("piece", ["KEY", "key ", "token:", "curl ", "://a:", "eyJ", "sk-", "bearer ", "cookie "])
def test_long_runs_of_a_cue_end_and_hold_no_credential(piece):
    text = piece * (72_000 // len(piece))

    assert mask_secrets(text) == text


pieces = st.sampled_from(
    ["password", "API_KEY", "--token", "=", ": ", " ", '"', "'", "\\", "\n", ",", "x9", VALUE, "1234", "Cookie: ", "é"]
)
texts = st.lists(pieces, max_size=12).map("".join)


@given(texts, texts)
def test_masked_json_is_still_json(first, second):
    assert len(json.loads(mask_secrets(json.dumps([first, {"password": second}, first])))) == 3


def test_a_very_long_value_is_masked_to_its_end():
    assert mask_secrets(f"SESSION_TOKEN={FILLER * 200} make") == "SESSION_TOKEN=[masked] make"
