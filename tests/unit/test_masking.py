"""Secret names, masking of values and of reprs, and cutting secrets from a text. Seeded."""

import json
import random
import time
from collections import namedtuple
from dataclasses import dataclass, field
from datetime import date
from urllib.parse import quote, quote_plus

import pytest
from celery.utils.saferepr import saferepr

from celery_reliable.policy.masking import Masker, Parameters
from celery_reliable.policy.reprs import mask_repr
from celery_reliable.policy.secret_names import any_looks_secret, looks_secret
from celery_reliable.policy.secrets import Secrets
from celery_reliable.policy.skimming import Skimmer

STARS = "*" * 8
SECRET = """
password db_pass PGPASSWORD passwd new_password2 passphrase secret client_secret clientSecret jwt
token accessToken X-Auth-Token csrfmiddlewaretoken api_tokens key stripe_key apiKey APIKey apikey
X-Api-Key API_KEYS private_key_pem AWS_SECRET_ACCESS_KEY Authorization Proxy-Authorization auth
auth_header Cookie Set-Cookie sessionid session_id session credentials sig X-Amz-Signature pin
pin_code otp cvv card_number cardNo ssn SENTRY_DSN password_reset_url secret_sort_key
api_key_prod API_KEY_STRIPE private_key_der signingkey encryptionkey dbpass authcode ssn_full
otp_sms pin_new passport_number
""".split()
HARMLESS = """
compass passed passenger passport bypass pass_rate first_pass author authority authenticated
sort_key cacheKey primary_key idempotency_key routing_key s3_key public_key key_id keyword monkey
keyboard max_tokens token_count token_type tokenizer secretary design signal signed_at spin ping
shipping mapping session_count password_changed_at credential_id card discard_number code class
keys sessions signatures token_ids max_new_tokens image_key api_key_name
""".split()


def test_names_go_by_words():
    assert [name for name in SECRET if not any_looks_secret([name, *HARMLESS * 2])] == []
    assert [name for name in HARMLESS if looks_secret(name)] == []


def shapes(x):
    """Each has the secret `x` once, and is its masked self if `x` is the mask."""
    return [
        {"user": "o'hara", "config": {"API_KEY": x, "region": "eu"}},
        [("Accept", "json"), ("Authorization", x)],
        [["X-Api-Key", x]],
        {"name": "X-Api-Key", "value": x},
        {"Value": x, "Key": "db_password"},
        {"ParameterKey": "DBPassword", "ParameterValue": x},
        ["mysql", "--password", x, "shop"],
        f"mysql --password {x} shop",
        [f"authorization:{x}"],
        f"x-api-key:{x}",
        f"redis://{x}@cache",
        f"Accept: json\r\nAuthorization: {x}\r\nHost: x",
        f"https://x/?a=1&sig={x}&b=2",
        f"https://{x}@host/a@b",
        f"postgres://app:{x}@db/x",
        f"redis://:{x}@cache",
        f"host=db password={x} user=ada",
        f"user[password]={x}&a=1",
        json.dumps({"a": [{"name": "jwt", "value": x}], "b": 1}),
        json.dumps({"body": json.dumps({"token": x})}),
        f'sent {{"password": "{x}", "a": 1',
        f"sent {{'password': '{x}'}}",
        {f"https://x/?token={x}": 200},
    ]


@pytest.mark.parametrize("index", range(len(shapes(""))))
def test_shapes(index):
    clear, shown = shapes("hunter2")[index], shapes(STARS)[index]
    masker = Masker()
    assert (masker.value(clear), masker.found) == (shown, {"hunter2"})
    assert Masker().value(shown) == shown
    if isinstance(clear, str):
        assert Masker().value(clear.encode()) == shown.encode()
    for write in (repr, saferepr):
        assert "hunter2" not in mask_repr(write((clear,)), Masker(), "")


@pytest.mark.parametrize(
    "value",
    [
        {"compass": "north", "passed": 3, "author": "ada", "sort_key": "name"},
        {"password": None, "token": "", "use_auth": True},
        {"key": "colour", "value": "red"},
        ["ssh://git@host/x", "http://auth:8000/", "session:42", "ada@example.com", "a=b: c"],
        ["Forgot your password", "Click here"],
        {"update_fields": ["token", "updated_at"]},
        "http://host:8000/users/ada@example.com --password --verbose",
        b"\xff\xd8 pw=\x01",
    ],
)
def test_a_value_with_no_secret_is_left_alone(value):
    masker = Masker()
    assert (masker.value(value) is value, masker.hid_any) == (True, False)


def test_what_a_secret_is_made_of_is_cut():
    masker, long = Masker(), "hunter2" + "abcdefghij" * 200
    masker.value(["postgres://app:a/b+c@db/x", {"secret": [date(1990, 3, 17), {"4111111111": 1}]}])
    masker.hide(long)
    text = f"a/b+c 1990-03-17 4111111111 {saferepr(long, maxlen=1024)}"
    assert Secrets(masker.found).cut(text) == f"{STARS} {STARS} {STARS} '{STARS}...'"


def test_a_secret_is_found_anywhere_in_a_large_value():
    rng = random.Random(6)
    row = {"id": 1, "name": "a@b", "value": None, "url": "https://x/?a=1", "tags": ["a", "b"]}
    assert Skimmer().has_no_secret({"rows": [row] * 100})
    others = [{b"token": "hunter2"}, b"jwt=hunter2", ' \n [["jwt", "hunter2"]]']
    others.append({"task": "t", "args": ["hunter2"], "kwargs": {}})
    for value in (shapes("hunter2") + others) * 10:
        for _ in range(rng.randrange(1, 4)):
            items = rng.choices([row, 1, "a: b", [], ("a", 2)], k=rng.choice([3, 20]))
            items.insert(rng.randrange(4), value)
            value = rng.choice([items, tuple(items), dict(enumerate(items))])
        masker = knowing("card")
        assert ("hunter2" in repr(masker.value(value)), masker.found) == (False, {"hunter2"})


def test_objects():
    @dataclass(slots=True)
    class Login:
        password: str
        note: str = field(repr=False, default="private")

    pair = namedtuple("Pair", "user token")("ada", "hunter3")
    masker = Masker()
    masked = masker.value([Login("hunter2"), pair, [(b"authorization", b"hunter4")]])
    assert repr(masked) == f"[<Login {STARS}>, <Pair {STARS}>, [(b'authorization', '{STARS}')]]"
    assert masker.found == {"hunter2", "hunter3", "hunter4"}


def knowing(*names):
    return Masker(lambda _: Parameters(names, secret={"card"}))


def test_a_call_is_masked_by_its_parameters():
    assert knowing("user", "card").call("t", ("ada", 4242), {}) == (("ada", STARS), {})
    assert knowing("key", "value").call("t", ("colour", "red"), {})[0] == ("colour", "red")
    assert knowing("key", "value").call("t", ("jwt",), {"value": "x"})[1] == {"value": STARS}
    step = {"task": "t", "args": [4242], "kwargs": {}}  # after the result of the step before it
    assert knowing("total", "card").value(step)["args"] == [STARS]
    assert knowing("total", "card").value(step | {"immutable": True})["args"] == [4242]


def test_huge_deep_and_cyclic_values_take_bounded_time():
    deep, wide, cycle = {"token": "hunter2"}, ["x"], {"token": "hunter2"}
    for _ in range(5_000):
        deep = [deep]
    for _ in range(50):
        wide = [wide] * 3
    cycle |= dict.fromkeys(range(100), cycle)
    texts = [
        unit * 100_000 for unit in ("a", "://", "://a:@", "key=", 'key:"\\', "[", "key ", "\n")
    ]
    began = time.process_time()
    for value in (deep, wide, cycle, texts * 2, *(f"{text}=key@" for text in texts)):
        masker = Masker()
        assert "hunter2" not in saferepr(masker.value(value), 1024, maxlevels=None)
    for text in texts:
        mask_repr(text, Masker(), "")
    assert Secrets(f"secret{n}" for n in range(10_000)).cut("x" * 10**6) == STARS
    assert time.process_time() - began < 20


def test_no_text_beside_or_in_a_secret_exposes_it():
    rng = random.Random(4)

    def noise(middle=""):
        text = middle.join(
            "".join(rng.choices("\\'\",: ()[]{}b=#\n", k=rng.randrange(5))) for _ in "ab"
        )
        return rng.choice([text, text, text.encode(), [text], {text: 1}])

    for _ in range(3_000):
        before, secret = noise(), noise("hunter2")
        for call in ((before, secret), {"user": before, "password": secret}):
            for write in (saferepr, repr):
                assert "hunter2" not in mask_repr(write(call), knowing("user", "card"), "t")


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("(Login(user='a', password='hunter2'),)", f"(Login(user='a', password='{STARS}'),)"),
        ("{'a': 1, 'token': 'hunter2 cut off...', ...}", "{'a': 1, 'token…"),
        ("(<User: ada>, 'hunter2')", "(<User: ada>,…"),
        ("(<User: ada>, [1])", "(<User: ada>,…"),
        ("{'h': <x>, 'value': 'hunter2', 'name': 'jwt'}", "{'h': <x>, 'value…"),
        ("('postgres://app:hun@ter2@db/x',)", f"('postgres://app:{STARS}@db/x',)"),
        ("{'at': datetime.date(2020, 1, 2), 'note': 'a token'}", None),
        ("{'code': 'row[\\'id\\']', 'n': 2}", None),
        ("(<user>, <card>)", None),
    ],
)
def test_reprs(text, shown):
    assert mask_repr(text, knowing("user", "card"), "t") == (shown or text)


def test_a_secret_is_cut_in_every_spelling():
    rng = random.Random(5)
    writers = [str, repr, ascii, json.dumps, quote, quote_plus, lambda text: repr(text.encode())]
    for _ in range(500):
        odd = "".join(rng.choices("\\'\" /+=&%é\n😀", k=4))
        secret, first, second = f"hunter2{odd}retnuh", *rng.choices(writers, k=2)
        cut = Secrets([secret]).cut(f"before {second(first(secret))} after")
        assert ("hunter" in cut, "retnuh" in cut, cut[:7], cut[-6:]) == (
            *(False, False, "before ", " after"),
        ), (secret, first, second)


@pytest.mark.parametrize(
    ("secrets", "text", "shown"),
    [
        (["1", "", "a", "True", "None", STARS], "line 1: a is True, or None", None),
        (["123"], "line 123, in f: cvv=123 of 91234", f"line 123, in f: cvv={STARS} of 91234"),
        (["Bearer abc.def"], "bad token abc.def", f"bad token {STARS}"),
        (["a=1; sid=abcdefgh"], "no session abcdefgh", f"no session {STARS}"),
        (["abcdefgh", "efghijkl"], "<abcdefghijkl>", f"<{STARS}>"),
    ],
)
def test_cutting(secrets, text, shown):
    assert Secrets(secrets).cut(text) == (shown or text)


@pytest.mark.parametrize("secret", ["amqp://me:hunter2@host/replies", {"token": "hunter2"}])
def test_a_secret_is_found_among_the_ids_of_a_signature(secret):
    step = {"task": "t", "args": [], "kwargs": {}, "options": {}}
    step |= {"subtask_type": None, "immutable": False}
    for place in ({"options": {"reply_to": secret}}, {"task": secret}, {"immutable": secret}):
        assert "hunter2" not in repr(Masker().value(step | place))
