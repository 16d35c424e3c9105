std = "lua51"
read_globals = { "ARGV", "KEYS", "cjson", "cmsgpack", "redis", "struct" }
max_line_length = 120
