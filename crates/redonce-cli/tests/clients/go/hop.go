package main

import (
	"context"
	"log"
	"time"

	"github.com/redis/go-redis/v9"
)

const pipelined = 10

// cutHop makes writes that have run and are unanswered when the hop to the proxy is cut.
func cutHop(client *redis.Client) {
	ctx := context.Background()
	reportAndRecover := func(err error) {
		if err != nil {
			log.Print(err)
			cue("report", "failed")
		} else {
			cue("report", "answered")
		}
		// The client must reconnect by itself.
		for client.Ping(ctx).Err() != nil {
			time.Sleep(10 * time.Millisecond)
		}
	}

	cue("cut", "single", 1)
	reportAndRecover(client.Incr(ctx, "single").Err())

	cue("cut", "many", pipelined)
	pipeline := client.Pipeline()
	for range pipelined {
		pipeline.Incr(ctx, "many")
	}
	_, err := pipeline.Exec(ctx)
	reportAndRecover(err)
}
