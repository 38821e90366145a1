package main

import (
	"bufio"
	"fmt"
	"log"
	"os"
)

var answers = bufio.NewScanner(os.Stdin)

// cue asks the test that runs this program for a fault, or reports to it. cues.rs is the other side.
func cue(words ...any) {
	fmt.Println(words...)
	if !answers.Scan() {
		log.Fatal("the test has ended")
	}
}

// losing makes a call, and loses Redis's reply to the first request that has the text.
func losing(text string, call func()) {
	cue("lose", text)
	call()
	cue("lost")
}
