"""Questions that plan many scenarios: what if (`whatif`), and how many devices for how long (`sizing`)."""
