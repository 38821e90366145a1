// Runs one story with go-redis. Arguments: the story, the port.
package main

import (
	"log"
	"os"
	"time"

	"github.com/redis/go-redis/v9"
)

// connect sets the client up as docs/proxy.md says.
func connect(port string) *redis.Client {
	return redis.NewClient(&redis.Options{Addr: "127.0.0.1:" + port, MaxRetries: -1, ReadTimeout: 5 * time.Second})
}

func main() {
	log.SetFlags(log.Lshortfile)
	switch story, port := os.Args[1], os.Args[2]; story {
	case "shop":
		shop{connect(port)}.run()
	case "hop":
		cutHop(connect(port))
	case "hop-default":
		cutHop(redis.NewClient(&redis.Options{Addr: "127.0.0.1:" + port}))
	default:
		log.Fatalf("no such story: %s", story)
	}
}
