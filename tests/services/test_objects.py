"""What one node says of a message's parts harms no other message."""

from flwr.app import ConfigRecord, RecordDict
from flwr.proto.message_pb2 import ObjectTree
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree

from secagg.services.flower_runtime.objects import Objects


def send(store, content):
    store.preregister(1, get_object_tree(content))
    for object_id, part in get_all_nested_objects(content).items():
        assert not store.is_whole(content.object_id)
        store.put(object_id, part.deflate())


def test_a_part_that_was_announced_with_false_children_still_arrives():
    store, record = Objects(), ConfigRecord({"server-round": 2})
    false = ObjectTree(object_id=record.object_id, children=[ObjectTree(object_id="a" * 64)])
    store.preregister(1, false)
    send(store, content := RecordDict({"config": record}))
    assert store.is_whole(content.object_id)


def test_a_part_that_was_stored_without_its_children_gets_them_in_a_later_message():
    store, content = Objects(), RecordDict({"config": ConfigRecord({"server-round": 2})})
    store.preregister(1, ObjectTree(object_id=content.object_id))
    store.put(content.object_id, content.deflate())
    store.preregister(1, get_object_tree(content))
    assert store.get_object_tree(content.object_id) == get_object_tree(content)


def test_a_reply_is_not_unpacked_unless_its_parts_have_the_children_that_they_name():
    store, content = Objects(), RecordDict({"config": ConfigRecord({"server-round": 2})})
    store.preregister(1, ObjectTree(object_id=content.object_id))
    store.put(content.object_id, content.deflate())
    send(store, content["config"])
    assert store.is_whole(content.object_id) and not store.is_safe_to_unpack(content.object_id)


def test_a_message_that_nests_too_deeply_is_never_whole():
    store = Objects(verify=False)
    for level in range(8):
        child = [ObjectTree(object_id=f"{level - 1:064x}")] if level else []
        store.preregister(1, ObjectTree(object_id=f"{level:064x}", children=child * 2))
        names = ",".join(each.object_id for each in child * 2)
        store.put(f"{level:064x}", f"RecordDict {names} 0\0".encode())
    assert [store.is_whole(f"{level:064x}") for level in (4, 5)] == [True, False]
