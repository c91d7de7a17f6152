"""The HTTP server: `routes/` handle requests, `http/` transports them, `workers/` holds their state."""
