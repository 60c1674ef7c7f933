"""Credentials that no `=` or `:` ties to an English name."""

import json

import pytest

from remory.history.secrets import MASK, mask_secrets

VALUE = "q7Lm2-not-real-4Xz9"
PLACES = [
    '{{"name":"DB_PASSWORD","value":"{}"}}',
    '{{"Name": "API_KEY", "Value": "{}"}}',
    "- name: API_KEY\n  value: {}",
    '{{"SecretString": "{}"}}',
    "machine a.test login ann password {}",
    "aws configure set aws_secret_access_key {}",
    "CREATE USER ann IDENTIFIED BY '{}'",
    "ALTER ROLE ann WITH PASSWORD '{}'",
    "ENV API_TOKEN {}",
    "| password | {} |",
    "**Password:** {}",
    "Password:\t{}",
    'os.environ.setdefault("API_KEY", "{}")',
    'get(url, auth=("ann", "{}"))',
    "client-key-data: {}",
    "contraseña: {}",
    "Kennwort: {}",
    "비밀번호: {}",
]


@pytest.mark.parametrize("place", PLACES)
def test_the_value_is_masked_in_text_and_in_arguments(place):
    arguments = json.dumps({"text": place.format(VALUE)}, ensure_ascii=False)

    assert mask_secrets(place.format(VALUE)) == place.format(MASK)
    assert json.loads(mask_secrets(arguments)) == {"text": place.format(MASK)}


@pytest.mark.parametrize(
    "text",
    [
        'fields = ["password", "address_2b"]',
        "the password PBKDF2PasswordHasher makes",
        "kubectl get secret shop-tls-2024",
        "changed the password 2024-05-01T10:00:00Z",
        "see the API key Docs/V2/keys.md",
    ],
)
def test_the_next_word_is_otherwise_left_alone(text):
    assert mask_secrets(text) == text
