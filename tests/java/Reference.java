import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.Locale;
import java.util.Properties;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;
import org.apache.kafka.streams.KeyValue;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.StreamsConfig;
import org.apache.kafka.streams.TopologyConfig;
import org.apache.kafka.streams.TopologyTestDriver;
import org.apache.kafka.streams.kstream.CogroupedKStream;
import org.apache.kafka.streams.kstream.EmitStrategy;
import org.apache.kafka.streams.kstream.JoinWindows;
import org.apache.kafka.streams.kstream.Joined;
import org.apache.kafka.streams.kstream.KGroupedStream;
import org.apache.kafka.streams.kstream.KStream;
import org.apache.kafka.streams.kstream.KTable;
import org.apache.kafka.streams.kstream.Materialized;
import org.apache.kafka.streams.kstream.Reducer;
import org.apache.kafka.streams.kstream.SessionWindows;
import org.apache.kafka.streams.kstream.SlidingWindows;
import org.apache.kafka.streams.kstream.TimeWindows;
import org.apache.kafka.streams.kstream.ValueJoiner;
import org.apache.kafka.streams.kstream.Windowed;
import org.apache.kafka.streams.processor.StateStore;
import org.apache.kafka.streams.state.BuiltInDslStoreSuppliers;
import org.apache.kafka.streams.state.Stores;
import org.apache.kafka.streams.test.TestRecord;

/**
 * What Kafka Streams makes of some records. A line of one word begins a case of that kind. Any other
 * is a topic, a key, a value and a time, with "-" for null, and is answered by a line of its results.
 */
public final class Reference {
    private static final Duration GRACE = Duration.ofMillis(5);
    private static final Reducer<String> APPEND = (a, b) -> a + b;
    private static final ValueJoiner<String, String, String> PAIR = (a, b) -> dash(a) + "+" + dash(b);

    private Reference() {}

    public static void main(String[] arguments) throws IOException {
        BufferedReader lines = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        TopologyTestDriver driver = null;
        for (String line = lines.readLine(); line != null; line = lines.readLine()) {
            String[] words = line.split(" ");
            if (words.length == 1) {
                if (driver != null) {
                    driver.close();
                }
                Properties settings = settings(arguments[0], line);
                StreamsBuilder builder = new StreamsBuilder(new TopologyConfig(new StreamsConfig(settings)));
                results(builder, line).to("out");
                driver = new TopologyTestDriver(builder.build(settings), settings);
                continue;
            }
            driver.createInputTopic(words[0], new StringSerializer(), new StringSerializer())
                .pipeInput(nullable(words[1]), nullable(words[2]), Long.parseLong(words[3]));
            StringBuilder results = new StringBuilder();
            for (TestRecord<String, String> result :
                    driver.createOutputTopic("out", new StringDeserializer(), new StringDeserializer()).readRecordsToList()) {
                results.append(dash(result.key()) + " " + dash(result.value()) + " " + result.timestamp() + ";");
            }
            System.out.println(results);
        }
    }

    private static Properties settings(String directory, String kind) {
        Properties settings = new Properties();
        settings.put(StreamsConfig.STATE_DIR_CONFIG, directory);
        settings.put(StreamsConfig.DEFAULT_KEY_SERDE_CLASS_CONFIG, Serdes.StringSerde.class);
        settings.put(StreamsConfig.DEFAULT_VALUE_SERDE_CLASS_CONFIG, Serdes.StringSerde.class);
        settings.put(StreamsConfig.APPLICATION_ID_CONFIG, kind);
        settings.put(StreamsConfig.BOOTSTRAP_SERVERS_CONFIG, "127.0.0.1:0");
        settings.put(StreamsConfig.DSL_STORE_SUPPLIERS_CLASS_CONFIG, BuiltInDslStoreSuppliers.InMemoryDslStoreSuppliers.class);
        settings.put(StreamsConfig.InternalConfig.EMIT_INTERVAL_MS_KSTREAMS_OUTER_JOIN_SPURIOUS_RESULTS_FIX, 0L);
        settings.put(StreamsConfig.STATESTORE_CACHE_MAX_BYTES_CONFIG, 0);
        return settings;
    }

    private static KStream<String, String> results(StreamsBuilder builder, String kind) {
        JoinWindows near = JoinWindows.ofTimeDifferenceAndGrace(Duration.ofMillis(9), GRACE).before(Duration.ofMillis(6));
        return switch (kind) {
            case "count" -> builder.<String, String>stream("a").groupByKey().count().toStream().mapValues(n -> n.toString());
            case "reduce" -> builder.<String, String>stream("a").groupByKey().reduce(APPEND).toStream();
            case "regroup" -> builder.<String, String>table("a")
                .groupBy((key, value) -> KeyValue.pair(value.compareTo("m") < 0 ? "low" : "high", value))
                .aggregate(() -> "", (key, value, all) -> all + "+" + value, (key, value, all) -> all + "~" + value)
                .toStream();
            case "table-filter" -> builder.<String, String>table("a").filter((key, value) -> value.compareTo("m") < 0).toStream();
            case "lookup-inner" -> builder.<String, String>stream("a").join(builder.<String, String>table("b"), PAIR);
            case "lookup-left" -> builder.<String, String>stream("a").leftJoin(builder.<String, String>table("b"), PAIR);
            case "global-inner" -> builder.<String, String>stream("a")
                .join(builder.<String, String>globalTable("b"), Reference::rowOf, PAIR);
            case "global-left" -> builder.<String, String>stream("a")
                .leftJoin(builder.<String, String>globalTable("b"), Reference::rowOf, PAIR);
            case "tables-inner" -> builder.<String, String>table("a").join(builder.<String, String>table("b"), PAIR).toStream();
            case "tables-left" -> builder.<String, String>table("a").leftJoin(builder.<String, String>table("b"), PAIR).toStream();
            case "tables-outer" -> builder.<String, String>table("a").outerJoin(builder.<String, String>table("b"), PAIR).toStream();
            case "streams-inner" -> builder.<String, String>stream("a").join(builder.<String, String>stream("b"), PAIR, near);
            case "streams-left" -> builder.<String, String>stream("a").leftJoin(builder.<String, String>stream("b"), PAIR, near);
            case "streams-outer" -> builder.<String, String>stream("a").outerJoin(builder.<String, String>stream("b"), PAIR, near);
            case "foreign-inner" -> builder.<String, String>table("a")
                .join(builder.<String, String>table("b"), value -> rowOf(null, value), PAIR).toStream();
            case "foreign-left" -> builder.<String, String>table("a")
                .leftJoin(builder.<String, String>table("b"), value -> value.equals("z") ? null : rowOf(null, value), PAIR).toStream();
            case "versioned-inner" -> builder.<String, String>stream("a").join(versioned(builder, "b"), PAIR);
            case "versioned-left" -> builder.<String, String>stream("a").leftJoin(versioned(builder, "b"), PAIR);
            // Its grace ends a millisecond before that of its windows, and of ours.
            case "versioned-grace" -> builder.<String, String>stream("a")
                .join(versioned(builder, "b"), PAIR, Joined.<String, String, String>as("join").withGracePeriod(GRACE.plusMillis(1)));
            case "versioned-latest" -> versioned(builder, "a").join(versioned(builder, "b"), PAIR).toStream();
            case "cogroup" -> cogroup(builder).aggregate(() -> "").toStream();
            case "cogroup-tumbling" -> cogroup(builder).windowedBy(TimeWindows.ofSizeAndGrace(Duration.ofMillis(10), GRACE))
                .aggregate(() -> "", kept()).toStream(Reference::withWindow);
            default -> windows(builder.<String, String>stream("a").filter((key, value) -> value != null).groupByKey(), kind)
                .toStream(Reference::withWindow);
        };
    }

    private static String withWindow(Windowed<String> key, String value) {
        return key.key() + "@" + key.window().start() + ".." + key.window().end();
    }

    private static KTable<String, String> versioned(StreamsBuilder builder, String topic) {
        return builder.table(topic, Materialized.<String, String>as(Stores.persistentVersionedKeyValueStore(topic, Duration.ofMillis(50))));
    }

    private static CogroupedKStream<String, String> cogroup(StreamsBuilder builder) {
        return builder.<String, String>stream("a").filter((key, value) -> value != null).groupByKey()
            .<String>cogroup((key, value, all) -> all + value)
            .cogroup(builder.<String, String>stream("b").filter((key, value) -> value != null).groupByKey(),
                (key, value, all) -> all + value.toUpperCase(Locale.ROOT));
    }

    private static KTable<Windowed<String>, String> windows(KGroupedStream<String, String> grouped, String kind) {
        EmitStrategy emit = kind.endsWith("-close") ? EmitStrategy.onWindowClose() : EmitStrategy.onWindowUpdate();
        TimeWindows tumbling = TimeWindows.ofSizeAndGrace(Duration.ofMillis(10), GRACE);
        return switch (kind.split("-")[0]) {
            case "tumbling" -> grouped.windowedBy(tumbling).emitStrategy(emit).reduce(APPEND, kept());
            case "hopping" -> grouped.windowedBy(tumbling.advanceBy(Duration.ofMillis(4))).emitStrategy(emit).reduce(APPEND, kept());
            case "sliding" -> grouped.windowedBy(SlidingWindows.ofTimeDifferenceAndGrace(Duration.ofMillis(6), GRACE))
                .emitStrategy(emit).reduce(APPEND, kept());
            case "session" -> grouped.windowedBy(SessionWindows.ofInactivityGapAndGrace(Duration.ofMillis(4), GRACE))
                .emitStrategy(emit).reduce(APPEND, kept());
            default -> throw new IllegalArgumentException(kind);
        };
    }

    /** With the least retention, a jump in time loses windows that are open or yet to be emitted. */
    private static <S extends StateStore> Materialized<String, String, S> kept() {
        return Materialized.<String, String, S>as("windows").withRetention(Duration.ofHours(1));
    }

    private static String rowOf(String key, String value) {
        return value == null ? null : "k" + value.charAt(0) % 3;
    }

    private static String dash(String text) {
        return text == null ? "-" : text;
    }

    private static String nullable(String text) {
        return text.equals("-") ? null : text;
    }
}
