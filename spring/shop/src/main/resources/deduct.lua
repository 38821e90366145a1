-- Takes one from the stock in KEYS[1], and counts in the hash KEYS[2] that order ARGV[1] has run.
redis.call('hincrby', KEYS[2], ARGV[1], 1)
return redis.call('decr', KEYS[1])
