// Package micro frames the comparisons that need no network. Every sample
// comes from a new process, so that neither side inherits the other's heap.
package micro

import (
	"encoding/json"
	"log"
	"os"
)

// Values are one round's measurements, by name.
type Values = map[string]float64

// Main measures the side that the program's argument names, and prints the values as JSON.
func Main(sides map[string]func() Values) {
	if len(os.Args) != 2 || sides[os.Args[1]] == nil {
		log.Fatal("want one argument: the side to measure")
	}
	if err := json.NewEncoder(os.Stdout).Encode(sides[os.Args[1]]()); err != nil {
		log.Fatal(err)
	}
}
