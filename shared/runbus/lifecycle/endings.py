"""The one event that ends a run, and what it means."""

from runbus.errors import RunbusError, error_from_event
from runbus.lifecycle.status import Trigger
from runbus.protocol import JsonObject


def ending_for(error: RunbusError, run_input: JsonObject) -> JsonObject:
    """AG-UI 1.0 ends a deliberate stop with a RUN_FINISHED, which clients before 1.0 reject."""
    event = error.to_event()
    major = str(run_input.get("protocolVersion") or "").partition(".")[0]
    if error.is_cancelled and major.isdecimal() and major.strip("0"):
        advice = event["metadata"]["runbus"] | {"code": error.code, "message": error.message}
        return {"type": "RUN_FINISHED", "outcome": {"type": "cancelled"}, "metadata": {"runbus": advice}}
    return event


def error_of(ending: JsonObject) -> RunbusError | None:
    """Why the run did not finish, in either form of ending."""
    if ending["type"] == "RUN_ERROR":
        return error_from_event(ending)
    if _outcome(ending).get("type") == "cancelled":
        advice = (ending.get("metadata") or {}).get("runbus") or {}
        return error_from_event(ending | {"code": advice.get("code", "CANCELLED"), "message": advice.get("message")})
    return None


def interrupts_of(ending: JsonObject) -> list[JsonObject]:
    outcome = _outcome(ending)
    return list(outcome.get("interrupts") or ()) if outcome.get("type") == "interrupt" else []


def trigger_of(ending: JsonObject) -> Trigger:
    if error := error_of(ending):
        return Trigger.ABORT if error.kind == "abort" else Trigger.FAIL
    return Trigger.INTERRUPT if interrupts_of(ending) else Trigger.FINISH


def _outcome(ending: JsonObject) -> JsonObject:
    return ending.get("outcome") or {}
