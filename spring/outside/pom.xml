<?xml version="1.0" encoding="UTF-8"?>
<!-- No module of this build: scripts/test-spring builds it elsewhere, from what was installed. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>outside</groupId>
  <artifactId>outside</artifactId>
  <version>1</version>

  <properties>
    <maven.compiler.release>17</maven.compiler.release>
    <project.build.sourceEncoding>UTF-8</project.build.sourceEncoding>
  </properties>

  <dependencyManagement>
    <dependencies>
      <dependency>
        <groupId>org.springframework.boot</groupId>
        <artifactId>spring-boot-dependencies</artifactId>
        <version>${boot.version}</version>
        <scope>import</scope>
        <type>pom</type>
      </dependency>
    </dependencies>
  </dependencyManagement>

  <dependencies>
    <dependency>
      <groupId>org.springframework.boot</groupId>
      <artifactId>spring-boot-starter-data-redis</artifactId>
      <exclusions>
        <exclusion>
          <groupId>io.lettuce</groupId>
          <artifactId>lettuce-core</artifactId>
        </exclusion>
      </exclusions>
    </dependency>
    <dependency>
      <groupId>io.redonce</groupId>
      <artifactId>redonce-spring-boot-starter</artifactId>
      <version>0-trial</version>
    </dependency>
    <dependency>
      <groupId>io.redonce</groupId>
      <artifactId>redonce-program</artifactId>
      <version>0-trial</version>
      <classifier>${platform}</classifier>
    </dependency>
  </dependencies>

  <build>
    <finalName>outside</finalName>
    <plugins>
      <plugin>
        <artifactId>maven-compiler-plugin</artifactId>
        <version>3.14.1</version>
      </plugin>
      <plugin>
        <groupId>org.springframework.boot</groupId>
        <artifactId>spring-boot-maven-plugin</artifactId>
        <version>${boot.version}</version>
        <executions>
          <execution>
            <goals>
              <goal>repackage</goal>
            </goals>
          </execution>
        </executions>
      </plugin>
    </plugins>
  </build>

  <!-- One driver alone, and no Actuator, Micrometer or pool beyond what it brings. -->
  <profiles>
    <profile>
      <id>lettuce</id>
      <dependencies>
        <dependency>
          <groupId>io.lettuce</groupId>
          <artifactId>lettuce-core</artifactId>
        </dependency>
      </dependencies>
    </profile>
    <profile>
      <id>jedis</id>
      <dependencies>
        <dependency>
          <groupId>redis.clients</groupId>
          <artifactId>jedis</artifactId>
        </dependency>
      </dependencies>
    </profile>
  </profiles>
</project>
