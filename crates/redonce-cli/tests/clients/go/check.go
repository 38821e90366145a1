package main

import (
	"fmt"
	"log"
	"os"
	"reflect"
)

// expect ends the program, naming its caller's line, unless the two are equal.
func expect[T any](got, want T) {
	if !reflect.DeepEqual(got, want) {
		fail(fmt.Sprintf("got %#v, want %#v", got, want))
	}
}

// must gives the value of a call that has to succeed.
func must[T any](value T, err error) T {
	if err != nil {
		fail(err.Error())
	}
	return value
}

func fail(message string) {
	_ = log.Output(3, message)
	os.Exit(1)
}
