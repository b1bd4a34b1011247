//go:build unix

package reactor_test

import (
	"bufio"
	"context"
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/reactor/reactor"
)

// overBridge makes a wsServer wrap its connections, so that they cannot move.
var overBridge bool

type hidingListener struct {
	net.Listener
	closes *atomic.Int64 // or nil
}

func (ln hidingListener) Accept() (net.Conn, error) {
	nc, err := ln.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return &hidingConn{nc, ln.closes}, nil
}

type hidingConn struct {
	net.Conn
	closes *atomic.Int64
}

func (nc *hidingConn) Close() error {
	if nc.closes != nil {
		nc.closes.Add(1)
	}
	return nc.Conn.Close()
}

// An opaqueConn shows nothing of what it wraps.
type opaqueConn struct{ hidden }

type hidden net.Conn

// A wrappingHijacker is middleware that wraps the connection which Hijack returns.
type wrappingHijacker struct {
	http.ResponseWriter
	wrap func(net.Conn) net.Conn
}

func (w wrappingHijacker) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	nc, rw, err := http.NewResponseController(w.ResponseWriter).Hijack()
	return w.wrap(nc), rw, err
}

func TestWebSocketsBehaveTheSameOverABridge(t *testing.T) {
	overBridge = true
	defer func() { overBridge = false }()
	runAll(t,
		TestTextThatIsNotUTF8IsAnErrorToWrite,
		TestAFrameOfAppendFrameCanBeTheReplyOfGo,
		TestOnlyAMessageThatGainsIsCompressedAndOnlyForThoseWhoAgreed,
		TestStalledWebSocketsHoldACompressedBroadcastOnce,
		TestAWebSocketIsNotReadWhileItsRepliesAreNotAndOnDrainFollows,
		TestAFloodOfPingsCannotFillTheOutputAndTheLastIsAnswered,
		TestAClientThatStaysCongestedStillGetsPongs,
		TestEndlessEmptyFragmentsTakeNoMemory,
		TestAHeaderAloneTakesNoMemoryAndHalfAMessageIsSeenByTheLimit,
		TestTheMessageLimitIsOneMiBAndMayPassTheInputLimit,
		TestInflatingStopsAtTheMessageLimit,
		TestAMessageThatIsSlowToInflateLetsOtherConnectionsIn,
		TestTheMemoryLimitSeesAMessageThatIsHalfInflated,
		TestAnEchoedWebSocketMessageAllocatesNothing,
		TestReceivingALargeMessageAllocatesNoRoomForIt,
		TestACallbacksErrorBecomesACloseFrame,
		TestCloseSendsItsCodeBehindAllThatWasWritten,
		TestOnCloseTellsHowTheClientLeft,
		TestShutdownClosesAWebSocketWith1001UnlessItsHandlerChooses,
		TestNoMessageFollowsACloseFrame,
		TestACloseFrameIsSentThoughTwoCallsOfGoFail,
		TestWebSocketConformance,
		TestOnlyASilentClientIsPingedAndOnlyOneThatDoesNotAnswerIsDropped,
		TestEachClientIsPingedOnItsOwnBeat,
		TestAHeartbeatOfZeroIsOff,
		TestAClientThatReadsEverythingButNeverAnswersIsDropped,
		TestAClientThatStopsReadingIsDroppedEvenIfItsInputWaits,
		TestASlowReaderOutlivesTheHeartbeat,
		TestASlowReaderOutlivesTheHeartbeatOverTCP,
		TestAPausedWebSocketOutlivesTheHeartbeat,
		TestAClosingWebSocketIsLeftToTheCloseTimeout,
		TestALoopThatFallsBehindDropsNoClientThatAnswered,
		TestPingsGoOutAheadOfTheReplyOfGo,
		TestAClientThatOnlyUploadsIsPinged,
		TestAPauseSparesOnlyAClientWhoseAnswerCannotBeRead,
		TestUpgradeChecksTheRequest,
		TestTheResponseHasTheUsersHeadersButNotInPlaceOfItsOwn,
		TestOnlyTheOwnOriginAndThoseListedAreLetIn,
		TestTheServersFirstSubprotocolThatIsOfferedIsChosen,
		TestAnOfferOfCompressionIsMetOrDeclined,
		TestABadOptionOfUpgradeIsNamedAndTheClientGets500,
		TestTheResponseLeavesAfterSetupAndAheadOfAllThatWasWritten,
		TestSetupMayCloseOrPanic,
		TestUpgradeTakesTheOptionsOfAdopt,
		TestAWebSocketLimitsWhatWaitsInItsSocket,
		TestAWebSocketTakesOnlyWholeFrames,
		TestEachConnectionGetsAMessageInItsOwnProtocol,
		TestNothingLandsInsideAMessageOfABlockingWriter,
		TestCallsThatWouldBreakAWebSocketAreRefused,
		TestNothingOvertakesThe101,
		TestPingsAreAnsweredDuringAPauseAndMessagesFollowInOrder,
		TestAPausedWebSocketReadsOnly64KiBAhead,
		TestAWebSocketsContextEndsAtTheCloseFrameButThatOfItsWorkDoesNot,
		TestMessagesThatCrossAShutdownsCloseFrameAreDelivered,
		TestTheFINWaitsASecondForTheClientsCloseFrame,
		TestHalfAMessageAtShutdownIsWaitedForOrReported,
		TestASlowCallbackDoesNotMakeAClientWhoseMessagesWaitSeemSilent,
		TestTheMessagesOfAClientThatClosesAndHangsUpAreAllSaved,
		TestAwaitsCallbackRunsAfterAResetWhetherOrNotAMessageFollows,
		TestTheCloseTimeoutSparesLastMessagesThatAreBeingSaved,
		TestOnlyACloseThatBlamesThePeerStopsItsLastMessages,
		TestAPausedWebSocketAnswersACloseFrameOnceItsWorkHasEnded,
		TestMessagesThatAreInflatedOffTheLoopKeepTheirPlaces,
		TestStatsAgreesWithOnCloseWhenAClientHangsUpAfterItsCloseFrame,
		TestAConnectionFromListenerIsCountedOnce,
		TestACallbackMayKeepItsThreadWhileAMessageIsHalfInflated,
	)
}

func TestUpgradeWorksOnAnyListener(t *testing.T) {
	for _, kind := range []string{"TLS", "wrapper", "TLS over a wrapper", "wrapper over TLS", "opaque wrapper"} {
		t.Run(kind, func(t *testing.T) {
			var logged logBuffer
			var closes atomic.Int64
			s := newWSServer(t, newReactor(t, logged.option()), wsEcho, nil)
			srv := httptest.NewUnstartedServer(s)
			switch kind {
			case "wrapper", "TLS over a wrapper":
				srv.Listener = hidingListener{srv.Listener, &closes}
			case "wrapper over TLS", "opaque wrapper":
				srv.Config.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
					s.ServeHTTP(wrappingHijacker{w, func(nc net.Conn) net.Conn {
						if nc = (&hidingConn{nc, &closes}); kind == "opaque wrapper" {
							return opaqueConn{nc}
						}
						return nc
					}}, r)
				})
			}
			secure := strings.Contains(kind, "TLS")
			s.connect = func() peer { return dial(t, srv.Listener.Addr()) }
			if srv.TLS = serverTLS(); secure {
				srv.StartTLS()
				s.connect = func() peer { return dial(t, srv.Listener.Addr()).secure(clientTLS()) }
			} else {
				srv.Start()
			}
			defer srv.Close()

			for round := range int64(2) {
				c, ws := s.open()
				c.sendText(prose(MiB))
				c.expectFrame(wsText, prose(MiB))
				state, hasTLS := ws.Conn().TLS()
				equal(t, []bool{hasTLS, state.Version == tls.VersionTLS13}, []bool{secure, secure})
				equal(t, ws.Conn().RemoteAddr().String()+" "+ws.Conn().LocalAddr().String(), c.LocalAddr().String()+" "+c.RemoteAddr().String())
				equal(t, ws.Conn().Control(func(uintptr) {}) != nil, kind == "opaque wrapper")
				equal(t, s.r.Stats().Bridged, 1)
				if kind != "TLS" {
					equal(t, closes.Load(), round)
				}
				c.sendClose("")
				c.expectClose(1000)
				ok(t, s.closeErr())
				equal(t, s.r.Stats().Bridged, 0)
				eventually(t, "the wrapper is closed", func() bool { return kind == "TLS" || closes.Load() == round+1 })
			}
			if kind != "opaque wrapper" {
				c, ws := s.open()
				ws.Conn().Abort(nil)
				c.expectReset()
			}
			equal(t, strings.Count(logged.String(), "level=WARN"), 1)
			contains(t, logged.String(), "Adoptable")
			contains(t, logged.String(), map[bool]string{true: "*tls.Conn", false: "reactor_test."}[kind == "TLS"])
		})
	}
}

func TestAnAbortedBridgeResetsItsPeerThoughItsWriteIsStuck(t *testing.T) {
	overBridge = true
	defer func() { overBridge = false }()
	eachScheme(t, func(t *testing.T, secure bool) {
		s := newWSServer(t, newReactor(t), wsEcho, nil).listen(secure)
		c, ws := s.open()
		flood := masked(wsFin|wsBinary, string(noise(64*KiB)))
		flooded := async(func() (err error) {
			for range KiB {
				_, err = io.WriteString(c, flood)
			}
			return err
		})
		eventually(t, "it is congested", ws.Conn().Congested)
		fallsAsleep(t, ws.Conn().Loop())
		atMost(t, s.r.Stats().Memory, MiB)
		ws.Conn().Abort(errBoom)
		wantErr(t, s.closeErr(), errBoom)
		wantErrType[*net.OpError](t, await(t, flooded))
	})
}

func TestABridgeDeliversAllThatCameBeforeAFailedWrite(t *testing.T) {
	const count = 80 // That is more than a paused WebSocket reads ahead, and less than its socket takes.
	got, release := 0, make(chan struct{})
	s, ln := newWSServer(t, newReactor(t), reactor.WebSocketHandler{OnMessage: func(ws *reactor.WebSocket, _ reactor.Message) error {
		if got++; got > 1 {
			return nil
		}
		return ws.Conn().Await(func(context.Context) error { <-release; return nil }, func(error) error { return nil })
	}}, nil), listen(t, "tcp")
	s.serve(hidingListener{ln, nil}).connect = func() peer { return dial(t, ln.Addr()) }
	c, ws := s.open()
	c.send(strings.Repeat(masked(wsFin|wsText, prose(KiB)), count))
	eventually(t, "it has read ahead", func() bool { return ws.Conn().Stats().BytesIn >= 63*KiB })
	c.reset()
	eventually(t, "a write fails", func() bool { return ws.Write(textMessage("news")) != nil })
	close(release)
	wantErrType[*os.SyscallError](t, s.closeErr())
	equal(t, got, count)
}

// A muteConn fails to write once it is told to, and panics in Close.
type muteConn struct {
	net.Conn
	mute *atomic.Bool
}

func (c muteConn) Write(p []byte) (int, error) {
	if c.mute.Load() {
		return 0, io.ErrShortWrite
	}
	return c.Conn.Write(p)
}

func (c muteConn) Close() error { c.Conn.Close(); panic("in Close") }

type muteListener struct {
	net.Listener
	mute *atomic.Bool
}

func (ln muteListener) Accept() (net.Conn, error) {
	nc, err := ln.Listener.Accept()
	return muteConn{nc, ln.mute}, err
}

func TestABridgeThatReadsAResetAheadOfItsLoopCancelsNoWork(t *testing.T) {
	overBridge = true
	defer func() { overBridge = false }()
	started, finish := make(chan context.Context), make(chan struct{})
	s := serveWS(t, reactor.WebSocketHandler{OnMessage: func(ws *reactor.WebSocket, _ reactor.Message) error {
		err := savers["Go"](ws.Conn(), func(ctx context.Context) error { started <- ctx; <-finish; return ctx.Err() })
		<-ws.Conn().Context().Done()
		return err
	}})
	c, ws := s.open()
	c.send(masked(wsFin|wsText, "save me") + masked(wsFin|wsClose, ""))
	ctx := await(t, started)
	c.reset()
	onLoop(t, ws.Conn().Loop(), func() {})
	fallsAsleep(t, ws.Conn().Loop())
	ok(t, ctx.Err())
	close(finish)
	ok(t, s.closeErr())
}

func TestABridgeEndsThoughItsWrapperFailsOnlyToWriteAndPanicsInClose(t *testing.T) {
	var logged logBuffer
	s, ln := newWSServer(t, newReactor(t, logged.option()), wsEcho, nil), muteListener{listen(t, "tcp"), new(atomic.Bool)}
	s.serve(ln).connect = func() peer { return dial(t, ln.Addr()) }
	c, _ := s.open()
	c.echoes()
	ln.mute.Store(true)
	eventually(t, "it closes though the client goes on talking", func() bool {
		io.WriteString(c, masked(wsFin|wsText, "unanswered"))
		return len(s.closed) > 0
	})
	wantErr(t, s.closeErr(), io.ErrShortWrite)
	eventually(t, "the panic is logged", func() bool { return strings.Contains(logged.String(), "in Close") })
}
