"""Bounds that every worker shares. Workflows see them, so lowering one can park open runs."""

# Fits Kafka's default `message.max.bytes`.
MAX_RECORD_BYTES = 1_000_000
# A dead letter holds a whole record of an input topic, which may allow more than ours do.
MAX_LETTER_BYTES = 4_000_000
# An input, output, signal or memory, as JSON. The rest of a record is left to its envelope.
MAX_VALUE_BYTES = 900_000
MAX_BIG_VALUE_BYTES = 256 * 2**20  # with a blob store
# A worker's runs take no more big values while they are busy with so much. Nor do its agents.
MAX_BIG_BYTES_AT_ONCE = 128 * 2**20
MAX_NESTING = 100
MAX_ID_LENGTH = 256
MAX_KEY_LENGTH = 1024
MAX_ERROR_BYTES = 2000
MAX_TRACEBACK_BYTES = 8000
MAX_SECRET_FIELDS = 32
MAX_SECRET_FIELD_LENGTH = 64
MAX_REMEMBERED_FAILURES = 5
MAX_REPLY_ADDRESSES = 32
MAX_CORRELATION_BYTES = 256

MAX_CALL_DEPTH = 32
MAX_OPEN_CALLS = 5000
MAX_CALLS_PER_RUN = 20_000
MAX_FALLBACKS = 16
MAX_NESTED_BUDGETS = 32
MAX_STEP_BYTES = 32_000_000
MAX_STEP_EVENT_BYTES = 2_000_000
MAX_JOURNAL_ENTRIES = 50_000
MAX_JOURNAL_BYTES = 256_000_000
MAX_EARLY_SIGNALS = 100
# From either on, `ctx.should_continue_as_new` is true.
LONG_JOURNAL_ENTRIES = 1000
LONG_JOURNAL_BYTES = 16_000_000
# Of one name, in a run's journal. Further ones wait in its mailbox.
MAX_UNRECEIVED_SIGNALS = 100
MAX_UNRECEIVED_BYTES = 1_000_000
# Past either, a run that continues as new leaves its oldest unreceived signals as dead letters.
MAX_CARRIED_SIGNALS = 5000
MAX_CARRIED_BYTES = 16_000_000
MAX_MAILBOX_SIGNALS = 1_000_000
MAX_MAILBOX_BYTES = 1_000_000_000
MAX_SCHEDULES = 10_000  # on one partition
MAX_QUESTION_BYTES = 16_000
MAX_ANSWER_SCHEMA_BYTES = 64_000
MAX_DEADLOCK_LENGTH = 128
MAX_RUNS_PER_QUERY = 500
MAX_CALLS_PER_LEASE = 500
MAX_LIVES_TOLD = 64
MAX_KEYS_PER_ERASURE = 500  # in one message

# An agent's steps, in one call.
MAX_STEPS = 10_000
MAX_BYTES_OF_STEPS = 32_000_000
MAX_STEPS_PER_MESSAGE = 500
MAX_SAID_BYTES = 32_000  # of what one step has told viewers, kept for its replay

MAX_PREVIEW_BYTES = 2000
MAX_EVENT_TEXT_BYTES = 16_000
MAX_EVENT_DATA_BYTES = 200_000
MAX_EVENTS_PER_EXECUTION = 100_000
MAX_RELAYED_EVENTS = 500  # in one message
