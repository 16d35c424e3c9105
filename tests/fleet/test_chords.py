"""Keeping a chord alive while its members wait."""

from types import SimpleNamespace

from celery import Celery

from governor.app import private
from governor.fleet.chords import chords_of


def test_extending_a_chord_never_shortens_a_results_life(redis):
    app = Celery(backend=redis.url, set_as_current=False)
    app.conf.update(result_expires=86_400, result_chord_expires=100)
    backend = app.backend
    backend.result_consumer.cancel_for = lambda task_id: None  # else a discarded result redials the server
    members = [app.AsyncResult(name) for name in ("short", "long", "unlimited")]
    app.GroupResult("chord", members).save()
    keys = [backend.get_key_for_task(member.id) for member in members]
    for member, key, ttl in zip(members, keys, (10, 86_400, None), strict=True):
        backend.store_result(member.id, 1, "SUCCESS")
        redis.client.expire(key, ttl) if ttl else redis.client.persist(key)
    private.prolong_chord(backend, "chord", 100)
    assert [round(redis.client.ttl(key), -2) for key in keys] == [100, 86_400, 0]
    assert redis.client.ttl(keys[2]) == -1


def test_a_malformed_callback_has_no_chord():
    callbacks = [{"options": ["list"]}, {"options": {"chord": {"task": "sum"}, "group_id": "id"}}]
    context = SimpleNamespace(group=None, chord=None, chain=None, callbacks=callbacks)
    assert chords_of(SimpleNamespace(_context=context)) == ["id"]
