import java.time.Duration;
import java.util.Properties;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.StreamsConfig;
import org.apache.kafka.streams.kstream.KStream;
import org.apache.kafka.streams.kstream.TimeWindows;

/**
 * Does one job twice, exactly once, and prints the seconds from the second run's first record to its
 * last commit. Arguments: the job, the broker, the input, the output, the number of records, a directory.
 */
public final class Streams {
    private Streams() {}

    public static void main(String[] arguments) throws InterruptedException {
        run(arguments, arguments[3] + "-warm-up");
        System.out.println(run(arguments, arguments[3]));
    }

    private static double run(String[] arguments, String output) throws InterruptedException {
        CountDownLatch left = new CountDownLatch(Integer.parseInt(arguments[4]));
        AtomicLong started = new AtomicLong();
        StreamsBuilder builder = new StreamsBuilder();
        KStream<String, String> input = builder.<String, String>stream(arguments[2]).peek((key, value) -> {
            if (started.get() == 0) {
                started.set(System.nanoTime());
            }
            left.countDown();
        });
        KStream<String, String> results = switch (arguments[0]) {
            case "Count" -> input.groupByKey().count().toStream().mapValues(count -> count.toString());
            case "Window" -> input.groupByKey()
                .windowedBy(TimeWindows.ofSizeAndGrace(Duration.ofSeconds(10), Duration.ofSeconds(1)))
                .aggregate(() -> "0", (key, value, bytes) -> Long.toString(Long.parseLong(bytes) + value.length()))
                .toStream((key, bytes) -> key.key() + "@" + key.window().start());
            default -> input.join(builder.<String, String>table(arguments[2] + "-table"), (value, row) -> row);
        };
        results.to(output);

        Properties settings = new Properties();
        settings.put(StreamsConfig.APPLICATION_ID_CONFIG, output);
        settings.put(StreamsConfig.BOOTSTRAP_SERVERS_CONFIG, arguments[1]);
        settings.put(StreamsConfig.STATE_DIR_CONFIG, arguments[5]);
        settings.put(StreamsConfig.PROCESSING_GUARANTEE_CONFIG, StreamsConfig.EXACTLY_ONCE_V2);
        settings.put(StreamsConfig.NUM_STREAM_THREADS_CONFIG, 2);
        // As often as we commit under a backlog, which lets its cache merge as many updates.
        settings.put(StreamsConfig.COMMIT_INTERVAL_MS_CONFIG, 500);
        settings.put(StreamsConfig.DEFAULT_KEY_SERDE_CLASS_CONFIG, Serdes.StringSerde.class);
        settings.put(StreamsConfig.DEFAULT_VALUE_SERDE_CLASS_CONFIG, Serdes.StringSerde.class);
        try (KafkaStreams streams = new KafkaStreams(builder.build(), settings)) {
            streams.start();
            left.await();
        }
        return (System.nanoTime() - started.get()) / 1e9;
    }
}
