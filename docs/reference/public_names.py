"""A Griffe extension and a MkDocs hook that keep the API reference to the promised names.

A package shows the names in its `__all__`. A class of `harness` shows only the members that are
listed here, because it can also have members without an underscore that only the engine uses.
"""

import re

import griffe

logger = griffe.get_logger(__name__)

HANDLE = "id status info children ancestry events waits delete"
APPROVALS = "approvals approve deny answer"

# `__init__` is listed for the classes that a user constructs.
MEMBERS = {
    "harness": {
        "Agent": "__init__ options",
        "Ancestor": "id seq",
        "ApprovalRequest": (
            "call_id tool arguments session_id labels requested_at expires_at question error"
        ),
        "Budget": "__init__ usd per by name when_spent",
        "CallOutput": "of kind text tool_calls usage files is_error",
        "CallView": "id tool arguments state result request_id is_question",
        "Change": "run_id seq event labels",
        "Child": "id result cancel send signal merge",
        "Chunk": "type text attempt tool arguments call_id is_error cursor",
        "CurrentCall": (
            "run_id attempt idempotency_key deps context message_context labels approved_by "
            "connection"
        ),
        "DamageReport": "checked damaged locked is_complete",
        "Entity": "__init__ execute state",
        "EntityEvent": "seq name event at",
        "EntityHandle": "id info execute state seq events follow fork ancestry delete",
        "Erased": "runs events kept_for_forks",
        "Event": "seq type at token data",
        "Executed": "seq events",
        "Files": "size read diff export changes_for commit unmerged unstored",
        "FolderChanges": "conflicts skipped diff readable_diff apply",
        "HistoryEntry": "message stop is_correction",
        "InboxMessage": "position type at data",
        "Inspection": (
            "info unread is_held due_at open events latest inbox worker context ancestry ancestors "
            "approvals waits retry tree"
        ),
        "Limit": "__init__ running starts requests tokens per by name",
        "LimitInfo": "limit measure cap used by",
        "MCPServer": "__init__",
        "Memory": "__init__ tools entity current",
        "Merged": "changed conflicts",
        "Notes": "put delete all search",
        "Page": "cursor scanned",
        "Price": "__init__ input output cache_read cache_write",
        "QueueInfo": "kind name labels limit depth oldest_wait",
        "Ran": "__init__",
        "Reply": "text output usage seq stop",
        "ResponseView": "id attempt reasoning text calls is_draft",
        "RunFailed": "run_id type message",
        "RunInfo": (
            "id kind name status labels created_at updated_at last_seq owner failing_projections "
            "is_branch"
        ),
        "Runtime": (
            "__init__ session start run get entity list approvals prune rebuild serve drain "
            "inspect delete erase usage queues notes check as_client is_worker is_entered "
            "is_working limits deliver_webhook find_damage"
        ),
        "Schedule": "__init__",
        "Session": (
            f"{HANDLE} {APPROVALS} send turn open_turns cancel messages agent usage compact fork "
            "files merge current_turn history seeded_at applied_at mark_applied turns "
            "branches edit"
        ),
        "Step": "keyed",
        "StepFailed": "step type message",
        "SyncClient": "__init__ start session run get list approvals call close",
        "SyncRun": f"id status info events retry delete {APPROVALS} result signal cancel",
        "SyncSession": (
            f"id status info events retry delete {APPROVALS} send turn cancel messages usage"
        ),
        "SyncTurn": "id result stream cancel withdraw",
        "TreeNode": "info is_last forked_at is_deleted is_inspected",
        "Turn": "id result stream watch cancel withdraw",
        "TurnFailed": "partial",
        "TurnView": "id message status responses requests stop error error_message is_open",
        "Wait": "limit labels ahead since call",
        "Webhook": "url signal wait",
        "Workflow": "options",
        "WorkflowRun": f"{HANDLE} {APPROVALS} result signal cancel retry fork usage",
    },
    "harness.models": {
        "Fallback": "__init__",
        "File": "__init__ from_path data media_type name text kind",
        "Image": "__init__ data media_type",
        "Message": "role parts text tool_calls tool_results interrupted",
        "Model": "name respond",
        "ModelError": "__init__ retryable retry_after rejected too_long",
        "ModelPool": "__init__ get close",
        "ModelRequest": (
            "instructions messages tools settings purpose output_schema attempt on_reasoning"
        ),
        "ModelResponse": "__init__ parts usage stop stop_detail context_tokens",
        "Opaque": "__init__ model data",
        "Text": "__init__ text",
        "ToolCall": "__init__ id name arguments",
        "ToolResult": "call_id content is_error images files",
        "ToolSpec": "name description parameters",
        "Usage": "__init__ input_tokens output_tokens cache_read_tokens cache_write_tokens usd",
    },
    "harness.models.anthropic_messages": {"AnthropicModel": "__init__"},
    "harness.models.openai_chat": {"OpenAIChatModel": "__init__"},
    "harness.models.openai_responses": {"OpenAIModel": "__init__"},
    "harness.workspace": {
        "File": "__init__ kind data",
        "Finished": "__init__ exit_code output",
        "Sandbox": "run scan read write close",
        "Stat": "__init__ kind size stamp",
    },
    "harness.drivers": {
        "AdaptedAgent": "__init__",
        "Adapter": "fold serve cannot_continue",
        "AdapterFold": "version classes initial apply",
        "Bubblewrap": "home process ended_with_lease",
        "Call": "__init__ id kind name policy body",
        "CallError": "__init__",
        "Classes": "__init__ of shape",
        "ExternalTool": "__init__",
        "Folder": "__init__ scan read write",
        "HeldSession": (
            "id agent state journal chunks workspace context tools provider limit_reached wake "
            "save_mirror read_mirror stop_call complete_turn fail_turn cancel_turn"
        ),
        "Journal": "request record is_awaited has_started open_calls is_busy next_start",
        "LeasedStream": "__init__ read append",
        "ModelLoop": "__init__ advance",
        "Policy": "__init__ checked",
        "SessionState": "messages turn usage adapter_state next_model_call transcript",
        "SharedLog": "id uid length discarded tags read append discard",
        "SharedLogs": "__init__ id_of find create page delete",
        "ToolCalls": "__init__ advance cancel",
        "TurnDriver": "advance is_busy wants_worker committed turn_ending stop",
        "TurnState": "id is_compaction is_cancelled answer failure calls open_calls steered",
        "WorkingCopy": "sandbox restore changes",
    },
    "harness.testing": {
        "AdapterReport": "verdicts problems",
        "AdapterRig": "script agent running",
        "AdapterScript": "folder records reply tools look_up refund pay shell_command",
        "Crash": "call boundary ran_twice possibly_ran outcome changed",
        "DrillReport": "problems crashes model_calls",
        "FrameworkRig": "script prepare answer running",
        "Lab": "runtime settle skip world clock",
        "ScriptedModel": "__init__ requests",
    },
    "harness.web": {
        "Access": "request action id session",
        "Grant": "__init__ by context labels session_id can_approve can_signal can_see_errors",
    },
    "harness.adapters.eve": {"ToolBridge": "__init__ write_tools"},
    "harness.adapters.langgraph": {
        "Answer": "approved text edits by",
        "WorldSaver": "__init__",
        "WorldStore": "__init__",
    },
    "harness.adapters.pydantic_ai": {"Durability": "__init__"},
    "harness.telemetry": {"Telemetry": "__init__"},
}


def on_post_page(output, **kwargs):
    """Remove the tooltips that name the internal module in which a type is defined."""
    return re.sub(r'<span title="harness\.[\w.]+">', "<span>", output)


class PublicNames(griffe.Extension):
    """Marks what the reference shows, once a package has been loaded."""

    def on_package(self, *, pkg, **kwargs):
        if pkg.name == "harness":
            show_listed_members(pkg)
        for module in walk(pkg, griffe.Module):
            show_exports(module)


def walk(parent, kind):
    """Return the modules or the classes that are defined in `parent`, at any depth."""
    found = []
    if isinstance(parent, kind):
        found.append(parent)
    for member in parent.members.values():
        if isinstance(member, griffe.Module | griffe.Class):
            found += walk(member, kind)
    return found


def show_exports(module):
    """Show the names in the module's `__all__`, and none of its other submodules."""
    if module.exports is None:
        return
    for name, member in list(module.members.items()):
        if isinstance(member, griffe.Module) and name in module.exports:
            member = restore_shadowed_import(module, member)
        member.public = name in module.exports


def restore_shadowed_import(package, submodule):
    """Return what the package exports under a submodule's name, and make that its member.

    Python gives the name to an imported function, but Griffe gives it to the submodule.
    """
    path = package.imports.get(submodule.name, submodule.path)
    if path == submodule.path:
        return submodule
    # The other names that come from the submodule cannot be looked up once it is replaced.
    for member in package.members.values():
        if member.is_alias and member.target_path.startswith(f"{submodule.path}."):
            member.resolve_target()
    alias = griffe.Alias(submodule.name, package.modules_collection[path], parent=package)
    package.members[submodule.name] = alias
    return alias


def show_listed_members(harness):
    """Leave each class of `harness` with its listed members, whether inherited or its own."""
    listed = {}
    for module, classes in MEMBERS.items():
        for name, members in classes.items():
            cls = harness.modules_collection[f"{module}.{name}"]
            if cls.is_alias:
                cls = cls.final_target
            listed[cls.path] = find_members(cls, members.split())
    for cls in walk(harness, griffe.Class):
        cls.members = listed.get(cls.path, {})
        cls.bases = []


def find_members(cls, names):
    """Return the named members of a class. A missing one fails a strict build."""
    members = cls.all_members
    for name in set(names) - set(members):
        logger.warning("The reference lists %s.%s, which does not exist.", cls.name, name)
    found = {}
    for name, member in members.items():
        if name not in names:
            continue
        if member.is_alias:
            # Griffe does not show an inherited member once the class has lost its bases.
            member = griffe.Alias(name, member.final_target, parent=cls)
        member.public = name != "__init__"
        found[name] = member
    return found
