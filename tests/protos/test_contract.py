import re
import subprocess
import sys
from itertools import pairwise

from mesh_core.model import input_requests, outcome, status, task
from tests.support.processes import ROOT
from toolmesh.v1 import invoker_pb2, status_pb2


def test_generated_stubs_are_up_to_date():
    subprocess.run([sys.executable, ROOT / "protos/generate.py", "--check"], check=True)


def test_every_service_method_message_and_field_has_a_comment():
    declaration = re.compile(r"(service|rpc|message|enum|oneof) |[^/].* = \d+;")
    lines = [
        line.strip()
        for path in (ROOT / "protos").rglob("*.proto")
        for line in path.read_text().splitlines()
    ]
    declarations = [
        (previous_line, line) for previous_line, line in pairwise(lines) if declaration.match(line)
    ]

    assert len(declarations) > 100
    assert [
        line for previous_line, line in declarations if not previous_line.startswith("//")
    ] == []


def test_messages_have_the_same_fields_as_their_structs():
    messages_by_struct = {
        status.Status: status_pb2.StatusResponse,
        status.UpstreamStatus: status_pb2.UpstreamStatus,
        status.EndpointStatus: status_pb2.EndpointStatus,
        status.LearnedRateLimit: status_pb2.LearnedRateLimit,
        status.FailedCall: status_pb2.FailedCall,
        outcome.Report: invoker_pb2.Report,
        task.TaskInfo: invoker_pb2.Task,
        input_requests.CallerInput: invoker_pb2.CallerInput,
    }
    for struct, message in messages_by_struct.items():
        assert set(struct.__struct_fields__) == set(message.DESCRIPTOR.fields_by_name)
