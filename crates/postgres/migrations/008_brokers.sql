ALTER TABLE postrider.checkpoints
    -- What `confirmed_sequence` and `spooled_sequence` say of the default broker, for each other one by the
    -- hash of its name.
    ADD broker_sequences jsonb NOT NULL DEFAULT '{}',
    -- A hash of the config that the last leader routed by, and the last dead letter from before that config.
    ADD routing          bigint,
    ADD rerouted_until   bigint NOT NULL DEFAULT 0;
