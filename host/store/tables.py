"""The schema, in SQL that both databases accept. Times are milliseconds since the Unix epoch."""

_FORMAT_1_COLUMNS = ("qm_pos", "qm_neg", "rate_hz", "aging_tracked", "aging_low", "aging_high")
_FORMAT_3_COLUMNS = ("nqn_pos", "nqn_neg", "load", "temperature", "humidity")
TREND_COLUMNS = (*_FORMAT_1_COLUMNS, *_FORMAT_3_COLUMNS)
"""The columns of `readings` that are aggregated in `trends`."""

_STREAM_KEY = "device TEXT NOT NULL, stream TEXT NOT NULL"
_READING_KEY = f"{_STREAM_KEY}, seq BIGINT NOT NULL"
_ASSIGNMENT_KEY = f"{_STREAM_KEY}, asset TEXT NOT NULL, origin TEXT NOT NULL"
_CHANNEL_KEY = "device TEXT NOT NULL, channel TEXT NOT NULL"
_AGGREGATES = ", ".join(
    f"{name}_mean DOUBLE PRECISION, {name}_max DOUBLE PRECISION, {name}_count BIGINT NOT NULL"
    for name in _FORMAT_1_COLUMNS
)

MIGRATIONS = (
    [
        f"""CREATE TABLE readings (
            {_READING_KEY}, time_ms BIGINT, channel TEXT NOT NULL, asset TEXT NOT NULL,
            unit TEXT NOT NULL, origin TEXT NOT NULL, state TEXT NOT NULL,
            has_pattern INTEGER NOT NULL, qm_pos DOUBLE PRECISION, qm_neg DOUBLE PRECISION,
            rate_hz DOUBLE PRECISION, aging_tracked DOUBLE PRECISION, aging_low DOUBLE PRECISION,
            aging_high DOUBLE PRECISION, aging_score DOUBLE PRECISION, aging_model TEXT NOT NULL,
            json TEXT NOT NULL, PRIMARY KEY (device, stream, seq)
        )""",
        "CREATE INDEX readings_by_time ON readings (device, channel, time_ms)",
        f"""CREATE TABLE patterns (
            {_READING_KEY}, first_row INTEGER NOT NULL, row_count INTEGER NOT NULL,
            json TEXT NOT NULL, PRIMARY KEY (device, stream, seq, first_row)
        )""",
        f"""CREATE TABLE channels (
            {_CHANNEL_KEY}, stream TEXT NOT NULL, last_seq BIGINT NOT NULL,
            heard_ms BIGINT NOT NULL, PRIMARY KEY (device, stream, channel)
        )""",
        f"""CREATE TABLE trends (
            {_CHANNEL_KEY}, period_ms BIGINT NOT NULL, start_ms BIGINT NOT NULL,
            asset TEXT NOT NULL, unit TEXT NOT NULL, origin TEXT NOT NULL,
            aging_model TEXT NOT NULL, time_ms BIGINT NOT NULL, {_AGGREGATES}
        )""",
        "CREATE INDEX trends_by_time ON trends (device, channel, period_ms, start_ms)",
        f"""CREATE TABLE stale_hours (
            {_CHANNEL_KEY}, start_ms BIGINT NOT NULL, PRIMARY KEY (device, channel, start_ms)
        )""",
        """CREATE TABLE alarms (
            device TEXT NOT NULL, stream TEXT NOT NULL, id BIGINT NOT NULL,
            revision BIGINT NOT NULL, time_ms BIGINT, severity TEXT NOT NULL, kind TEXT NOT NULL,
            acknowledged INTEGER NOT NULL, cleared INTEGER NOT NULL, json TEXT NOT NULL,
            PRIMARY KEY (device, stream, id)
        )""",
        "CREATE INDEX standing_alarms ON alarms (device) WHERE acknowledged * cleared = 0",
        """CREATE TABLE acknowledgements (
            device TEXT NOT NULL, stream TEXT NOT NULL, id BIGINT NOT NULL, severity TEXT NOT NULL,
            person TEXT, time_ms BIGINT NOT NULL, PRIMARY KEY (device, stream, id, severity)
        )""",
        """CREATE TABLE health (
            device TEXT NOT NULL, connection TEXT NOT NULL, revision BIGINT NOT NULL,
            heard_ms BIGINT NOT NULL, online INTEGER NOT NULL, json TEXT NOT NULL,
            PRIMARY KEY (device, connection, revision)
        )""",
        "CREATE INDEX health_by_time ON health (device, heard_ms)",
        """CREATE TABLE devices (
            device TEXT PRIMARY KEY, stream TEXT NOT NULL, connection TEXT NOT NULL,
            revision BIGINT NOT NULL, online INTEGER NOT NULL, last_seq BIGINT NOT NULL,
            alarm_revisions BIGINT NOT NULL, json TEXT NOT NULL
        )""",
        """CREATE TABLE streams (
            device TEXT NOT NULL, stream TEXT NOT NULL, complete_seq BIGINT NOT NULL,
            PRIMARY KEY (device, stream)
        )""",
        """CREATE TABLE gaps (
            device TEXT NOT NULL, stream TEXT NOT NULL, first_seq BIGINT NOT NULL,
            last_seq BIGINT NOT NULL, PRIMARY KEY (device, stream, last_seq, first_seq)
        )""",
        """CREATE TABLE skipped (
            kind TEXT PRIMARY KEY, messages BIGINT NOT NULL, last_topic TEXT NOT NULL,
            last_reason TEXT NOT NULL
        )""",
        f"""CREATE TABLE campaigns (
            specimen TEXT PRIMARY KEY, {_CHANNEL_KEY}, start_ms BIGINT NOT NULL, end_ms BIGINT,
            broke_down INTEGER NOT NULL
        )""",
        f"""CREATE TABLE labels (
            source TEXT NOT NULL, {_CHANNEL_KEY}, start_ms BIGINT NOT NULL, end_ms BIGINT NOT NULL,
            PRIMARY KEY (device, channel, start_ms)
        )""",
    ],
    [
        "ALTER TABLE readings ADD COLUMN qm_is_bound INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE trends ADD COLUMN qm_is_bound INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE readings ADD COLUMN run TEXT NOT NULL DEFAULT ''",
        "ALTER TABLE alarms ADD COLUMN uid TEXT",
        f"""CREATE TABLE runs (
            {_STREAM_KEY}, id TEXT NOT NULL, first_seq BIGINT NOT NULL, last_seq BIGINT NOT NULL,
            PRIMARY KEY (device, stream, id)
        )""",
        "CREATE INDEX runs_by_seq ON runs (device, last_seq)",
        """INSERT INTO runs
            SELECT device, stream, '', 1, max(last_seq) FROM channels GROUP BY device, stream""",
        f"""CREATE TABLE ancestors (
            {_STREAM_KEY}, ancestor TEXT NOT NULL, last_seq BIGINT NOT NULL,
            PRIMARY KEY (device, stream, ancestor)
        )""",
        f"""CREATE TABLE branches (
            {_STREAM_KEY}, base TEXT NOT NULL, first_seq BIGINT NOT NULL, last_seq BIGINT NOT NULL,
            heard_ms BIGINT NOT NULL, PRIMARY KEY (device, stream)
        )""",
        f"""CREATE TABLE stream_statuses (
            {_STREAM_KEY}, connection TEXT NOT NULL, revision BIGINT NOT NULL,
            online INTEGER NOT NULL, last_seq BIGINT NOT NULL, alarm_revisions BIGINT NOT NULL,
            run TEXT NOT NULL, connected_ms BIGINT NOT NULL, heard_ms BIGINT NOT NULL,
            json TEXT NOT NULL, PRIMARY KEY (device, stream)
        )""",
        """INSERT INTO stream_statuses SELECT device, stream, connection, revision, online,
            last_seq, alarm_revisions, '', 0, 0, json FROM devices""",
        "CREATE TABLE retention_policy (max_age_days BIGINT NOT NULL)",
        "ALTER TABLE trends ADD COLUMN retention_state INTEGER NOT NULL DEFAULT 0",
        """CREATE INDEX pending_retention ON trends (start_ms, device)
            WHERE period_ms = 86400000 AND retention_state = 0""",
        f"""CREATE TABLE archived_hours (
            {_CHANNEL_KEY}, start_ms BIGINT NOT NULL, stream TEXT NOT NULL,
            first_seq BIGINT NOT NULL, last_seq BIGINT NOT NULL, reading_count BIGINT NOT NULL,
            asset TEXT NOT NULL, unit TEXT NOT NULL, origin TEXT NOT NULL,
            aging_model TEXT NOT NULL, time_ms BIGINT NOT NULL, {_AGGREGATES},
            qm_is_bound INTEGER NOT NULL, PRIMARY KEY (device, channel, start_ms, stream, first_seq)
        )""",
        f"""CREATE TABLE daily_readings (
            {_READING_KEY}, channel TEXT NOT NULL, asset TEXT NOT NULL, start_ms BIGINT NOT NULL,
            PRIMARY KEY (device, channel, asset, start_ms)
        )""",
        """CREATE TABLE expired_ranges (
            device TEXT NOT NULL, stream TEXT NOT NULL, first_seq BIGINT NOT NULL,
            last_seq BIGINT NOT NULL, PRIMARY KEY (device, stream, last_seq, first_seq)
        )""",
        "ALTER TABLE gaps ADD COLUMN aggregated_seq BIGINT NOT NULL DEFAULT 0",
        """CREATE INDEX unaggregated_gaps ON gaps (device, stream, first_seq)
            WHERE aggregated_seq < last_seq""",
        """CREATE TABLE events (
            device TEXT NOT NULL, key TEXT NOT NULL, time_ms BIGINT NOT NULL, asset TEXT NOT NULL,
            kind TEXT NOT NULL, text TEXT NOT NULL, person TEXT, note TEXT,
            PRIMARY KEY (key, device)
        )""",
        "CREATE INDEX events_by_asset ON events (asset, time_ms)",
        "CREATE INDEX events_by_device ON events (device, asset, time_ms)",
        "ALTER TABLE readings ADD COLUMN has_waveforms INTEGER NOT NULL DEFAULT 0",
        f"""CREATE TABLE waveforms (
            {_READING_KEY}, json TEXT NOT NULL, PRIMARY KEY (device, stream, seq)
        )""",
        "CREATE TABLE event_backlog (device TEXT PRIMARY KEY)",
        """INSERT INTO event_backlog SELECT device FROM channels
            UNION SELECT device FROM devices UNION SELECT device FROM alarms""",
        f"""CREATE TABLE assignments (
            {_ASSIGNMENT_KEY}, first_setup BIGINT NOT NULL, setup BIGINT NOT NULL,
            last_seq BIGINT NOT NULL, start_ms BIGINT NOT NULL, end_ms BIGINT NOT NULL,
            start_heard_ms BIGINT NOT NULL, end_heard_ms BIGINT NOT NULL, restore_id TEXT,
            restored_from TEXT, restored_seq BIGINT NOT NULL DEFAULT 0, settings_order BIGINT,
            PRIMARY KEY (device, stream, asset, origin)
        )""",
        "CREATE INDEX assignments_by_asset ON assignments (asset, start_heard_ms)",
        # The setup is only in the JSON, so it is 0 until the stream's next reading.
        """INSERT INTO assignments (device, stream, asset, origin, first_setup, setup, last_seq,
                start_ms, end_ms, start_heard_ms, end_heard_ms)
            SELECT c.device, c.stream, asset, origin, 0, 0, max(seq),
                max(coalesce(time_ms, heard_ms)), max(coalesce(time_ms, heard_ms)),
                max(heard_ms), max(heard_ms)
            FROM channels c CROSS JOIN readings r
            WHERE (r.device, r.stream, r.seq) = (c.device, c.stream, c.last_seq)
            GROUP BY c.device, c.stream, asset, origin""",
        f"""CREATE TABLE asset_records (
            {_ASSIGNMENT_KEY}, channel TEXT NOT NULL, seq BIGINT NOT NULL,
            baseline_stream TEXT NOT NULL, baseline_seq BIGINT NOT NULL, json TEXT NOT NULL,
            PRIMARY KEY (device, stream, asset, origin, channel)
        )""",
        f"""CREATE TABLE asset_settings (
            {_STREAM_KEY}, asset TEXT NOT NULL, is_left INTEGER NOT NULL DEFAULT 0,
            json TEXT NOT NULL, PRIMARY KEY (device, stream, asset, is_left)
        )""",
        "CREATE TABLE retirements (device TEXT PRIMARY KEY, person TEXT, time_ms BIGINT NOT NULL)",
        "CREATE INDEX alarms_by_uid ON alarms (uid)",
    ],
    [
        *(f"ALTER TABLE readings ADD COLUMN {name} DOUBLE PRECISION" for name in _FORMAT_3_COLUMNS),
        *(
            f"ALTER TABLE {table} ADD COLUMN {name}_{column}"
            for table in ("trends", "archived_hours")
            for name in _FORMAT_3_COLUMNS
            for column in (
                "mean DOUBLE PRECISION",
                "max DOUBLE PRECISION",
                "count BIGINT NOT NULL DEFAULT 0",
            )
        ),
        f"""CREATE TABLE shelves (
            {_CHANNEL_KEY}, kind TEXT NOT NULL, asset TEXT NOT NULL, origin TEXT NOT NULL,
            severity TEXT NOT NULL, person TEXT, note TEXT NOT NULL, start_ms BIGINT NOT NULL,
            expiry_ms BIGINT NOT NULL, PRIMARY KEY (device, channel, kind)
        )""",
        """CREATE TABLE notification_destinations (
            name TEXT PRIMARY KEY, service TEXT NOT NULL, encrypted_url TEXT NOT NULL,
            min_severity TEXT NOT NULL, group_names TEXT NOT NULL, escalation_ms BIGINT NOT NULL,
            link_url TEXT, web_url TEXT, digest_due_ms BIGINT, lease_id TEXT,
            available_ms BIGINT NOT NULL, failure_count BIGINT NOT NULL, last_error TEXT,
            last_sent_ms BIGINT
        )""",
        """CREATE TABLE notification_outbox (
            destination TEXT NOT NULL, key TEXT NOT NULL, kind TEXT NOT NULL,
            severity TEXT NOT NULL, is_backlog INTEGER NOT NULL, start_ms BIGINT NOT NULL,
            end_ms BIGINT, due_ms BIGINT, sent_ms BIGINT, message_id TEXT, json TEXT NOT NULL,
            PRIMARY KEY (destination, key)
        )""",
        """CREATE INDEX pending_notifications ON notification_outbox (destination)
            WHERE due_ms IS NOT NULL AND sent_ms IS NULL""",
        """CREATE TABLE collector_sessions (
            id TEXT PRIMARY KEY, connected_ms BIGINT, outage_start_ms BIGINT,
            heard_ms BIGINT NOT NULL, error TEXT
        )""",
    ],
)
"""Item `n` contains the statements that upgrade format `n` to format `n + 1`."""
FORMAT_VERSION = len(MIGRATIONS)
