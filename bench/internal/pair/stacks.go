package pair

// stack names a contender, so that a job can carry it to a child.
type stack string

const (
	// These three are managed connections. Their clients send from OnMessage, from a
	// goroutine that awaits each echo, and from one that calls Poll before it does.
	callbacks stack = "callbacks"
	requests  stack = "requests"
	polled    stack = "polled"

	quickNeighbour    stack = "quick neighbour"
	blockingNeighbour stack = "blocking neighbour"
	stream            stack = "stream"
	datagrams         stack = "datagrams"

	overTCP         stack = "net"
	overRdmanet     stack = "rdmanet"
	gnetOverTCP     stack = "gnet"
	grpcOverTCP     stack = "grpc"
	grpcOverRdmanet stack = "grpc over rdmanet"

	blocksOverTCP     stack = "blocks over net"
	blocksOverRdmanet stack = "blocks over rdmanet"
	sends             stack = "sends"
	reads             stack = "reads"
	writes            stack = "writes"

	calls       stack = "calls"
	inlineCalls stack = "inline calls"
	fetches     stack = "fetches"
)

func (j job) contender() contender {
	return map[stack]contender{
		callbacks: managed{j}, requests: managed{j}, polled: managed{j},
		quickNeighbour: withNeighbour{j}, blockingNeighbour: withNeighbour{j}, stream: &oneWay{job: j}, datagrams: endpoints{j},
		overTCP: tcp, overRdmanet: rdma, gnetOverTCP: gnetStack{}, grpcOverTCP: grpcStack{tcp}, grpcOverRdmanet: grpcStack{rdma},
		blocksOverTCP: largeWrites{j, tcp}, blocksOverRdmanet: largeWrites{j, rdma},
		sends: largeMessages{j}, reads: oneSided{j}, writes: oneSided{j},
		calls: rpcCalls{j}, inlineCalls: rpcCalls{j}, fetches: rpcCalls{j},
	}[j.Stack]
}
