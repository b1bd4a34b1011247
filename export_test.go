package reactor

const (
	RaceEnabled   = raceEnabled
	MaxHandshakes = maxHandshakes
)
