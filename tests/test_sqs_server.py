"""The SQS test server enforces Amazon's documented rules, so that tests which rely on them can fail."""

import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

boto3 = pytest.importorskip("boto3")
ClientError = pytest.importorskip("botocore.exceptions").ClientError


class Queue:
    """A new queue, and a client with a worker's credentials."""

    def __init__(self, server, suffix="", attributes=None, **rules):
        self.name = uuid.uuid4().hex + suffix
        self.url = server.create_queue(self.name, 30, **attributes or {})
        self.client = boto3.client("sqs", endpoint_url=server.env["AWS_ENDPOINT_URL"])
        server.set_rules(self.name, **rules)

    def call(self, action, **parameters):
        return getattr(self.client, action)(QueueUrl=self.url, **parameters)

    def get_error_code(self, action, **parameters):
        with pytest.raises(ClientError) as caught:
            self.call(action, **parameters)
        return caught.value.response["Error"]["Code"]

    def send_messages(self, *bodies):
        self.call("send_message_batch", Entries=[{"Id": body, "MessageBody": body} for body in bodies])

    def receive_messages(self, count=10, **parameters):
        """Returns the receipt handle of each body, in the order of delivery."""
        messages = self.call("receive_message", MaxNumberOfMessages=count, **parameters).get("Messages", [])
        return {message["Body"]: message["ReceiptHandle"] for message in messages}


def test_max_visibility_counts_from_the_receive_for_single_calls_and_each_batch_entry(sqs):
    queue = Queue(sqs, max_visibility_seconds=100)
    queue.send_messages("old", "new")
    handles = queue.receive_messages(1)
    time.sleep(3)
    handles |= queue.receive_messages(1)
    entries = [{"Id": body, "ReceiptHandle": handle, "VisibilityTimeout": 97} for body, handle in handles.items()]
    response = queue.call("change_message_visibility_batch", Entries=entries)
    assert [entry["Id"] for entry in response["Successful"]] == ["new"]
    assert [(entry["Id"], entry["Code"]) for entry in response["Failed"]] == [("old", "InvalidParameterValue")]
    code = queue.get_error_code("change_message_visibility", ReceiptHandle=handles["old"], VisibilityTimeout=97)
    assert code == "InvalidParameterValue"
    queue.call("change_message_visibility", ReceiptHandle=handles["old"], VisibilityTimeout=0)
    queue.call("change_message_visibility", ReceiptHandle=queue.receive_messages()["old"], VisibilityTimeout=97)


def test_the_default_max_visibility_is_twelve_hours(sqs):
    queue = Queue(sqs)
    queue.send_messages("a")
    handle = queue.receive_messages()["a"]
    queue.call("change_message_visibility", ReceiptHandle=handle, VisibilityTimeout=43_100)
    code = queue.get_error_code("change_message_visibility", ReceiptHandle=handle, VisibilityTimeout=43_200)
    assert code == "InvalidParameterValue"


def test_the_in_flight_quota_fails_short_polls_and_empties_long_polls(sqs):
    queue = Queue(sqs, max_in_flight=2)
    queue.send_messages("a", "b", "c", "d")
    handles = queue.receive_messages()
    assert list(handles) == ["a", "b"]
    assert queue.get_error_code("receive_message") == "OverLimit"
    assert queue.receive_messages(WaitTimeSeconds=1) == {}
    queue.call("delete_message", ReceiptHandle=handles["a"])
    assert list(queue.receive_messages()) == ["c"]


def test_retention_counts_from_the_send_and_deletes_messages_in_flight(sqs):
    queue = Queue(sqs, attributes={"MessageRetentionPeriod": 2})
    queue.send_messages("received", "visible")
    handle = queue.receive_messages(1)["received"]
    time.sleep(2)
    code = queue.get_error_code("change_message_visibility", ReceiptHandle=handle, VisibilityTimeout=0)
    assert code == "ReceiptHandleIsInvalid"
    queue.send_messages("new")
    assert list(queue.receive_messages()) == ["new"]


def test_a_message_is_dead_lettered_after_max_receive_count_receives(sqs):
    queue = Queue(sqs)
    dead_letter_url = sqs.add_dead_letter_queue(queue.url, max_receive_count=2)
    queue.send_messages("a")
    assert [list(queue.receive_messages(VisibilityTimeout=0)) for _ in range(3)] == [["a"], ["a"], []]
    assert [message["Body"] for message in sqs.client.receive_message(QueueUrl=dead_letter_url)["Messages"]] == ["a"]


def test_a_denied_action_covers_its_batch_call_and_exempts_the_admin(sqs):
    queue = Queue(sqs, denied_actions=["SendMessage"])
    assert queue.get_error_code("send_message", MessageBody="a") == "AccessDenied"
    assert queue.get_error_code("send_message_batch", Entries=[{"Id": "b", "MessageBody": "b"}]) == "AccessDenied"
    sqs.client.send_message(QueueUrl=queue.url, MessageBody="c")
    assert list(queue.receive_messages()) == ["c"]
    assert sqs.get_call_counts(queue.name) == {"SendMessage": 1, "SendMessageBatch": 1, "ReceiveMessage": 1}


def test_the_round_trip_delay_does_not_serialize_calls(sqs):
    queue = Queue(sqs, round_trip_seconds=1)
    started_at = time.monotonic()
    with ThreadPoolExecutor(10) as executor:
        list(executor.map(queue.send_messages, "abcdefghij"))
    assert 1 <= time.monotonic() - started_at < 10


def test_concurrent_batch_calls_lose_and_repeat_nothing(sqs):
    queue = Queue(sqs)

    def send_and_delete(index):
        queue.send_messages(*(f"{index}-{number}" for number in range(10)))
        handles = queue.receive_messages()
        entries = [{"Id": body, "ReceiptHandle": handle} for body, handle in handles.items()]
        assert not queue.call("delete_message_batch", Entries=entries).get("Failed")
        return handles

    with ThreadPoolExecutor(8) as executor:
        bodies = [body for handles in executor.map(send_and_delete, range(16)) for body in handles]
    assert len(bodies) == len(set(bodies)) == 160
    attributes = queue.call("get_queue_attributes", AttributeNames=["All"])["Attributes"]
    assert attributes["ApproximateNumberOfMessages"] == attributes["ApproximateNumberOfMessagesNotVisible"] == "0"


def test_a_fifo_queue_keeps_its_order_after_a_timeout_and_deduplicates_after_a_delete(sqs):
    queue = Queue(sqs, ".fifo")
    for body in "ab":
        queue.call("send_message", MessageBody=body, MessageGroupId="group", MessageDeduplicationId=body)
    queue.receive_messages(VisibilityTimeout=1)
    handles = queue.receive_messages(WaitTimeSeconds=10)
    assert list(handles) == ["a", "b"]
    for handle in handles.values():
        queue.call("delete_message", ReceiptHandle=handle)
    queue.call("send_message", MessageBody="a", MessageGroupId="group", MessageDeduplicationId="a")
    assert queue.receive_messages() == {}


def test_an_unknown_rule_is_an_error(sqs):
    with pytest.raises(ValueError, match="max_inflight"):
        sqs.set_rules("any", max_inflight=1)
