"""The state of one worker process: its open galleries, its queues and its jobs."""
