package main

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"
)

const (
	stock  = 2000
	buyers = 20
)

// shop uses go-redis's features, each with a lost reply.
type shop struct{ *redis.Client }

func (s shop) run() {
	ctx := context.Background()
	s.commands(ctx)
	s.pipelines(ctx)
	s.watching(ctx)
	s.script(ctx)
	s.blockingPop(ctx)
	s.messages(ctx)
	s.sellOut(ctx)
}

func (s shop) commands(ctx context.Context) {
	kettle := map[string]string{"name": "kettle", "cents": "1999"}
	losing("product", func() { expect(must(s.HSet(ctx, "product", kettle).Result()), 2) })
	expect(must(s.HGetAll(ctx, "product").Result()), kettle)

	losing("owner", func() { expect(must(s.SetNX(ctx, "owner", "me", time.Hour).Result()), true) })
	expect(must(s.SetNX(ctx, "owner", "you", time.Hour).Result()), false)
}

func (s shop) pipelines(ctx context.Context) {
	for key, pipeline := range map[string]redis.Pipeliner{"piped": s.Pipeline(), "atomic": s.TxPipeline()} {
		count := pipeline.Incr(ctx, key)
		score := pipeline.ZIncrBy(ctx, "ranks:{"+key+"}", 1.5, "kettle")
		read := pipeline.Get(ctx, key)
		losing(key, func() { must(pipeline.Exec(ctx)) })
		expect([]any{count.Val(), score.Val(), read.Val()}, []any{int64(1), 1.5, "1"})
	}
}

func (s shop) watching(ctx context.Context) {
	double := func(meanwhile func()) error {
		return s.Watch(ctx, func(tx *redis.Tx) error {
			balance := must(tx.Get(ctx, "balance").Int64())
			meanwhile()
			_, err := tx.TxPipelined(ctx, func(pipeline redis.Pipeliner) error {
				return pipeline.IncrBy(ctx, "balance", balance).Err()
			})
			return err
		}, "balance")
	}
	must(s.Set(ctx, "balance", 5_000_000, 0).Result())
	losing("5000000", func() { expect(double(func() {}), nil) })
	expect(double(func() { must(s.Incr(ctx, "balance").Result()) }), error(redis.TxFailedErr))
	expect(must(s.Get(ctx, "balance").Int64()), 10_000_001)
}

func (s shop) script(ctx context.Context) {
	add := redis.NewScript("return redis.call('incrby', KEYS[1], ARGV[1])")
	// The first run sends the hash in vain and then the source. The second needs only the hash.
	for _, sum := range []int64{7_000_000, 14_000_000} {
		losing("7000000", func() { expect(must(add.Run(ctx, s, []string{"scripted"}, 7_000_000).Int64()), sum) })
	}
}

func (s shop) blockingPop(ctx context.Context) {
	must(s.RPush(ctx, "jobs", "one", "two").Result())
	losing("jobs", func() { expect(must(s.BLPop(ctx, time.Minute, "jobs").Result()), []string{"jobs", "one"}) })
	expect(must(s.LRange(ctx, "jobs", 0, -1).Result()), []string{"two"})

	popped := make(chan []string)
	go func() { popped <- must(s.BLPop(ctx, time.Minute, "later").Result()) }()
	cue("waiting")
	losing("three", func() { expect(must(s.RPush(ctx, "later", "three").Result()), 1) })
	expect(<-popped, []string{"later", "three"})
}

func (s shop) messages(ctx context.Context) {
	subscriber := s.Subscribe(ctx, "news")
	must(subscriber.Receive(ctx))
	heard := subscriber.Channel()
	losing("first", func() { must(s.Publish(ctx, "news", "first").Result()) })
	must(s.Publish(ctx, "news", "second").Result())
	expect([]string{(<-heard).Payload, (<-heard).Payload}, []string{"first", "second"})
	expect(subscriber.Close(), nil)
}

// sellOut sells all the stock, and checks that no two buyers got the same reply.
func (s shop) sellOut(ctx context.Context) {
	left := make([]int64, stock)
	var sale sync.WaitGroup
	for orders := range slices.Chunk(left, stock/buyers) {
		sale.Go(func() {
			for order := range orders {
				orders[order] = must(s.Decr(ctx, "stock").Result())
			}
		})
	}
	sale.Wait()
	slices.Sort(left)
	for want, got := range left {
		expect(got, int64(want))
	}
}
